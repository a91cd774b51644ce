"""Real exports of SmolLM2-135M-Instruct: first verdicts, damage, and a misread scale.

python -m benchmarks.exports sound damage widespread --text WIKITEXT.txt
"""

import argparse
import tempfile
from pathlib import Path

import torch

from pytest_trtllm import Drift
from pytest_trtllm.tasks.export.cost_rules import Cost
from pytest_trtllm.tasks.export.task import from_config
from pytest_trtllm.tasks.task import DATA
from tests.support import damage, exports, models
from tests.support.bench import Bench

RECIPES = [
    "llmcompressor-int4", "llmcompressor-int4-gptq", "llmcompressor-int4-awq",
    "llmcompressor-int8-smoothquant", "llmcompressor-fp8-dynamic", "llmcompressor-nvfp4",
    "modelopt-fp8", "modelopt-int4-awq",
    "llmcompressor-int4-rotated", "llmcompressor-mxfp4", "llmcompressor-fp8",
    "llmcompressor-fp8-block", "modelopt-nvfp4", "modelopt-int8-smoothquant", "autoround-gptq",
]  # fmt: skip
WIDESPREAD = ("llmcompressor-fp8-dynamic", "llmcompressor-int4", "llmcompressor-int4-rotated")
MISREAD = ("5.mlp.down_proj", "15.mlp.up_proj", "20.self_attn.v_proj", "10.self_attn.q_proj")
EXPORT, COST = from_config(None)


def exported(recipe, text):
    wanted = {"SmolLM2": (models.folder(models.SMOLLM), [recipe])}
    return exports.made(wanted, f"--text={text.resolve()}")["SmolLM2", recipe]


def files_of(export, given):
    return exports.LocalExport(models.folder(models.SMOLLM), export, device=given.device)


def against_rounding(files):
    """Return the export's KL in multiples of our own rounding's, with its sampling noise."""
    task = files.bound(COST)
    cost = Cost(files.on_text(task.passages, task.tokens)[1])
    return f"{cost.kl / cost.rounding_kl:.2f} ± {cost.kl_noise / cost.rounding_kl:.2f}"


def sound(given):
    print(
        "| Recipe | `export` | `export-cost` | Perplexity | Top-1 | KL | Rounding's KL | Ratio | "
        "`short` | Floor |"
    )
    for recipe in given.recipes:
        files = files_of(export := exported(recipe, given.text), given)
        faithful, cost = files.verdict(EXPORT), files.verdict(COST)
        task, dtype = Drift.from_file(DATA / "short.jsonl"), "bfloat16"
        model = models.folder(models.SMOLLM)
        fields = {"checkpoint": str(export), "dtype": dtype, "device": given.device}
        bench = Bench(model, task, dtypes=[dtype], **fields)
        drift = bench.judge(engine := bench.engine())
        print(
            f"| {recipe} | {faithful.status} | {cost.status} | {cost.measured:+.1f}% | "
            f"{cost.data['top1']:.0%} | {cost.data['kl']:.3f} | {cost.data['rounding_kl']:.3f} | "
            f"{against_rounding(files)} | {drift.status}, {drift.measured:.2f}x | "
            f"{drift.data['floor']:.3f} |",
            *(f"\n  {one}" for one in (faithful, cost, drift) if one.status != "passed"),
            flush=True,
        )
        for name in MISREAD if recipe == RECIPES[0] else ():
            weight = engine.engine.model.get_parameter(f"model.layers.{name}.weight")
            own, weight.data = weight.data, weight.data * 1.25
            verdict, weight.data = bench.judge(engine), own
            print(f"  layers.{name} read 1.25 times too large: {verdict.status}: {verdict.summary}")


def damaged(given):
    named = 0
    kinds = {name: kind for name, kind in damage.KINDS.items() if kind.recipe in given.recipes}
    for name, kind in kinds.items():
        with tempfile.TemporaryDirectory() as folder:
            export = kind.apply(exported(kind.recipe, given.text), Path(folder, "export"))
            verdict = files_of(export, given).verdict(EXPORT)
        tensors = verdict.data.get("tensors", ())
        named += (right := len(tensors) == 1 and tensors[0].startswith(kind.expected))
        print(f"{'named' if right else 'MISSED'}: {name}: {verdict.summary}", flush=True)
    print(f"{named} of {len(kinds)} named, with no other tensor")


def _one_scale_doubled(name, tensor):
    return tensor * 2 if name.endswith("layers.1.mlp.up_proj.weight_scale") else tensor


def widespread(given):
    """Print the verdicts on damage that once passed for a rotation, or hid behind one."""
    changes = {
        "a tile transposed in every matrix": damage.tile_transposed,
        "one matrix's scales doubled": _one_scale_doubled,
    }
    for recipe in (recipe for recipe in given.recipes if recipe in WIDESPREAD):
        for name, change in changes.items():
            with tempfile.TemporaryDirectory() as folder:
                export = damage.everywhere(exported(recipe, given.text), Path(folder, "x"), change)
                files = files_of(export, given)
                faithful, cost = files.verdict(EXPORT), files.verdict(COST)
                rule = ", ".join(finding["rule"] for finding in cost.data["findings"])
                print(
                    f"| {recipe} | {name} | {faithful.status} | {rule} | "
                    f"{cost.measured:+.0f}% | {against_rounding(files)} |",
                    flush=True,
                )


if __name__ == "__main__":
    parts = {"sound": sound, "damage": damaged, "widespread": widespread}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--text", type=Path, required=True, help="to calibrate on")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    arguments = parser.parse_args()
    with torch.no_grad():
        for part in arguments.parts:
            parts[part](arguments)
