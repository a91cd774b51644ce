"""False alarms of `short` with signatures: python -m benchmarks.direction.alarms --sets 0 100

Every run has its own prompts, cut from CNN/DailyMail, its own reference, and the largest share of
the false alarms that a check can have. The embedded engine takes the harmless changes in turn.
"""

import random
import re
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from pytest_trtllm import Drift
from pytest_trtllm.backends.openai.backend import OpenAIBackend
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.runner.checker import FALSE_ALARMS_PER_RUN
from pytest_trtllm.store.datasets import Datasets
from tests.support import models

from .faults import parser_of
from .rig import Rig

PROMPTS = 24
CHANGES = {
    "none": {},
    "batches of 7": {"max_batch_size": 7},
    "paged cache": {"options": {"kv_cache_config": {"enable_block_reuse": True}}},
    "batches of 2": {"max_batch_size": 2},
}


def openings(datasets):
    """Return the first few words of many CNN/DailyMail sentences, in a fixed random order."""
    rows = datasets.rows(
        "cnn_dailymail", "test", ("article",), hub="abisee/cnn_dailymail", config="3.0.0"
    )
    draw = random.Random(0)
    sentences = [s.split() for row in rows[:600] for s in re.split(r"(?<=\.) ", row["article"])]
    prompts = sorted({" ".join(words[: draw.randint(5, 16)]) for words in sentences if words[16:]})
    draw.shuffle(prompts)
    return prompts


def server(options, folder, exits):
    """Return a backend for a llama.cpp or vLLM server of the model, which `exits` closes."""
    fields = {"backend": "openai", "dtype": options.dtype, "url": options.url}
    if options.engine == "llama.cpp":
        from tests.support import llama_cpp

        weights = Path(exits.enter_context(tempfile.TemporaryDirectory()), "model.gguf")
        llama_cpp.write_gguf(folder, weights, options.dtype)
        fields |= {
            "checkpoint": str(weights),
            "server": llama_cpp.server_command(slots=options.prompts),
        }
    deployment = models.deployment(folder, **fields)
    deployment = replace(deployment, weights_dir=fields.get("checkpoint", str(folder)))
    return exits.enter_context(closing(OpenAIBackend(deployment)))


def row_of(options, number, prompts):
    """Check a healthy engine on one numbered set of prompts, and return its rig and result row."""
    rig = Rig(options, Drift(prompts, name=f"set-{number}-{len(prompts)}"))
    change = (
        list(CHANGES)[number % len(CHANGES)] if options.engine == "embedded" else options.engine
    )
    with ExitStack() as exits:

        def engine():
            """Load the embedded engine with this set's change, or connect to the server."""
            if change in CHANGES:
                return rig.bench.engine(dtype=options.dtype, **CHANGES[change])
            return server(options, rig.bench.folder, exits)

        run, tokens = rig.run(change, engine, FALSE_ALARMS_PER_RUN / 11)
    verdict = run.verdict()
    nearest = max(
        (abs(size) / limit for size, _, limit in verdict.data["probes"].values()), default=0
    )
    row = {"name": f"set-{number}", "engine": options.engine, "change": change, "tokens": tokens}
    row |= {
        "status": verdict.status,
        "rules": [finding["rule"] for finding in verdict.data["findings"]],
    }
    row["versions"] = dict(run.measured.info.versions) if options.engine != "embedded" else {}
    ratio = round(verdict.data["drift"] / verdict.data["floor"], 2)
    return rig, row | {"prompts": len(prompts), "ratio": ratio, "of the limit": round(nearest, 2)}


def main():
    """Check each set of prompts in the range, and store a row for it."""
    parser = parser_of(__doc__)
    parser.add_argument("--sets", type=int, nargs=2, default=(0, 100), metavar=("FROM", "TO"))
    parser.add_argument(
        "--prompts", type=int, default=PROMPTS, help=f"of each set, up to {PROMPTS}"
    )
    parser.add_argument("--engine", choices=("embedded", "llama.cpp", "vLLM"), default="embedded")
    parser.add_argument("--url", help="of a vLLM server with this model and dtype")
    options = parser.parse_args()
    prompts = openings(Datasets(Settings(datasets=options.datasets), sys.stderr))
    for number in range(*options.sets):
        rig, row = row_of(options, number, prompts[number * PROMPTS :][: options.prompts])
        engine_versions = row.pop("versions")
        rig.write("alarms", row, **engine_versions)


if __name__ == "__main__":
    main()
