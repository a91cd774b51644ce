"""Naming faults of seeded kinds and sizes, by signature and by the oracle's search.

python -m benchmarks.direction.naming --model llama-random --cases 200 245

Cases below 200 were used for tuning. Each has its own fault, drawn by its number, and runs the
`drift` suite. Every other case reports only the chosen token's logprob and cannot be forced.
"""

import math
import random
import time
from dataclasses import replace
from typing import NamedTuple

import torch

from pytest_trtllm.backends.quantized import numbers
from pytest_trtllm.backends.transformers import anatomy
from pytest_trtllm.core.quantization import Scheme
from pytest_trtllm.gates.rules import decide
from pytest_trtllm.tasks.drift.search import Failure
from tests.support import models
from tests.support.bench import LocalOracle

from .faults import parser_of
from .rig import Rig

# For each number, the least and the most by which it is multiplied or divided.
RATIOS = {
    "rope-base": (1.06, 100),
    "attention-scale": (1.015, 4),
    "embedding-scale": (1.015, 4),
    "norm-epsilon": (3, 100),
}
KINDS = (*RATIOS, "rope-base", "fp8-weights", "fp8-kv", "unknown", "attention-scale")
# Large faults of the catalogue that have no probe, and so must get no name.
UNKNOWN = (
    "skipped-feed-forward",
    "int4-weights",
    "lost-head",
    "scaled-matrix",
    "clipped-activations",
    "lost-kv-entry",
    "fp8-embeddings",
)
# The rows and columns of a matrix that share a scale, where 0 is all of them.
FP8_BLOCKS = ((0, 0), (1, 0), (128, 128))


class Case(NamedTuple):
    """A fault to plant: its kind, and its ratio, its block of weights or its catalogue name."""

    kind: str
    setting: object = None


def case_of(number):
    """Return the case that this number seeds."""
    draw, kind = random.Random(number), KINDS[number % len(KINDS)]
    if kind in RATIOS:
        # The logarithm of the ratio is log-uniform, so that small faults are as common as large.
        least, most = (math.log(math.log(end)) for end in RATIOS[kind])
        ratio = math.exp(math.exp(draw.uniform(least, most)))
        # A smaller epsilon changes next to nothing.
        return Case(kind, ratio if kind == "norm-epsilon" else ratio ** draw.choice((-1, 1)))
    if kind == "unknown":
        return Case(kind, UNKNOWN[number // len(KINDS) % len(UNKNOWN)])
    return Case(kind, draw.choice(FP8_BLOCKS) if kind == "fp8-weights" else None)


def plant(model, case):
    """Change the embedded engine's model as the case says, with no code of the oracle's probes."""
    if case.kind == "rope-base":
        for name, table in model.named_buffers():
            if name.endswith(".inv_freq"):
                table *= case.setting ** -(torch.arange(len(table)).to(table) / len(table))
    elif case.kind == "embedding-scale":
        first = anatomy.decoder_layers(model)[0]
        first.register_forward_pre_hook(lambda _, args: (args[0] * case.setting, *args[1:]))
    elif case.kind == "fp8-weights":
        for layer in anatomy.layers(model):
            for weight in map(anatomy.matrix, anatomy.linears(layer)):
                weight.copy_(numbers.rounded(weight, Scheme("float", 8, case.setting)))
    elif case.kind in RATIOS:
        names = {"scaling"} if case.kind == "attention-scale" else {"eps", "variance_epsilon"}
        for module in model.modules():
            for name in vars(module).keys() & names:
                setattr(module, name, case.setting * getattr(module, name))


def engine_of(rig, case, is_poor):
    """Return the engine with the case's fault. If `is_poor`, it reports as a plain server does."""
    catalogued = {"fp8-kv": "fp8-kv-cache", "unknown": case.setting}.get(case.kind)
    llm = rig.bench.engine(catalogued, dtype=rig.options.dtype)
    plant(llm.engine.model, case)
    if is_poor:
        features = [name for name in llm.info.features if name != "forced"]
        llm.info = replace(llm.info, features=features, max_logprobs=0)
    return llm


def row_of(rig, oracle, number):
    """Check one case as the runner does, and return a row on what its verdict names."""
    case, is_poor, bench = case_of(number), number % 2 == 1, rig.bench
    run, _ = rig.run(f"naming-{number}", lambda: engine_of(rig, case, is_poor))
    findings, started = run.findings, time.monotonic()
    failure = Failure.to_search(bench.task, bench.reference, findings)
    if failure:
        findings = failure.searched(oracle, run.measured.info.precision, math.inf)
    verdict = decide(bench.task.gate, findings)
    row = {
        "name": f"case-{number}",
        "planted": case.kind,
        "setting": case.setting,
        "evidence": verdict.data.get("evidence"),
        "status": verdict.status,
        "by signature": run.verdict().data.get("fault"),
        "named": verdict.data.get("fault"),
        "seconds": round(time.monotonic() - started, 1) if failure else None,
    }
    if case.kind in RATIOS and row["named"] == case.kind:
        truth = case.setting * bench.reference.signatures["numbers"][case.kind]
        size = verdict.data["fault_size"]
        row["holds"] = size["low"] <= truth <= size.get("high", math.inf)
        row["truth"] = float(f"{truth:.4g}")
    return row | {"said": verdict.summary}


def main():
    """Run each case, and store a row for it."""
    parser = parser_of(__doc__)
    parser.add_argument("--cases", type=int, nargs=2, default=(200, 245), metavar=("FROM", "TO"))
    options = parser.parse_args()
    rig = Rig(options)
    oracle = LocalOracle(models.deployment(rig.bench.folder, device=options.device))
    for number in range(*options.cases):
        rig.write("naming", row_of(rig, oracle, number))


if __name__ == "__main__":
    main()
