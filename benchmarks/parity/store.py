"""Store an engine's outputs on `parity`'s prompts: python -m benchmarks.parity.store NAME --url URL

The first engine to reach a set of prompts chooses its paths, and all others follow them. So any two
stored engines can be judged against each other, by `python -m benchmarks.parity.judge`. Several
engines may be stored at once. Without --url, the engine is the embedded one.
"""

import argparse
import gzip
import io
import json
import random
import re
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from pytest_trtllm.backends.openai.backend import OpenAIBackend
from pytest_trtllm.core.generation import Request
from pytest_trtllm.core.sampling import SamplingConfig
from pytest_trtllm.core.settings import Settings, default_cache
from pytest_trtllm.formats.text import read_json_lines
from pytest_trtllm.store.files import lock
from pytest_trtllm.store.models import Models
from pytest_trtllm.tasks.filler import Filler
from pytest_trtllm.tasks.parity import measure
from pytest_trtllm.tasks.parity.twins import STEPS, TwinMaker
from pytest_trtllm.tasks.task import DATA
from tests.support import models

from ..provenance import made_with
from ..setting import MODELS

OUTPUTS = default_cache() / "benchmarks" / "parity"
PROMPTS = 24


def model_folder(model):
    """Return the folder of a benchmark model with trained weights."""
    row = MODELS[model]
    return Models(Settings(), io.StringIO()).locate(row["model"], row["revision"])


def prompts_of(number):
    """Return the bundled prompts for set 0, and the openings of random sentences for any other."""
    if number == 0:
        return [row["prompt"] for _, row in read_json_lines(DATA / "short.jsonl")]
    files = ("summaries.jsonl", "more-summaries.jsonl")
    articles = [row["article"] for name in files for _, row in read_json_lines(DATA / name)]
    sentences = [part.split() for text in articles for part in re.split(r"(?<=\.) ", text)]
    draw = random.Random(number)
    return [" ".join(words[: draw.randint(4, 12)]) for words in draw.sample(sentences, PROMPTS)]


def pairs_of(llm, number):
    """Return the twins of a numbered set.

    In even sets all prompts begin with the same special token, as those of a model with a BOS do.
    That is the harder case, as the twins then share the rounding of their attention sink.
    """
    filler = Filler.of(llm)
    maker = TwinMaker(llm, filler)
    prompts = [llm.encode(prompt) for prompt in prompts_of(number)]
    sampling = SamplingConfig(max_new_tokens=STEPS)
    pairs = maker.of_prompts([Request(ids, sampling) for ids in prompts])
    pairs += maker.of_lists(None, number)
    if number % 2 or filler.first:
        return pairs
    start = llm.deployment.shape.end_ids[0]
    return [replace(pair, prompts=[(start, *ids) for ids in pair.prompts]) for pair in pairs]


def store(llm, name, number, folder):
    """Run a numbered set on the engine, and write what it did into the set's folder."""
    folder /= f"set-{number}"
    folder.mkdir(parents=True, exist_ok=True)
    pairs, run, paths = pairs_of(llm, number), None, folder / "paths.json"
    with lock(folder / "paths.lock"):
        if not paths.exists():
            pairs, run = measure.lead(llm, name, pairs)
            paths.write_text(json.dumps([[pair.stage, pair.name, pair.path] for pair in pairs]))
    if run is None:
        stored = zip(pairs, json.loads(paths.read_text()), strict=True)
        run = measure.follow(llm, name, [replace(pair, path=row[2]) for pair, row in stored])
    traces = [
        [
            [trace.ends_early, [[token, list(step.items())] for token, step in trace.choices]]
            for trace in pair
        ]
        for pair in run.traces
    ]
    record = {"precision": asdict(llm.info.precision), "device": llm.info.device, "traces": traces}
    record |= made_with(**llm.info.versions)
    (folder / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(record).encode()))


def main():
    """Store each set of prompts in the range for one engine."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the engine's name; a faulty one's ends in +FAULT")
    parser.add_argument("--model", choices=MODELS, default="SmolLM2-135M")
    parser.add_argument("--folder", type=Path, help="the model's files (default: the hub's)")
    parser.add_argument("--url", help="a running server")
    parser.add_argument("--row", type=json.loads, default={}, help="a row's keys, as JSON")
    parser.add_argument("--sets", type=int, nargs=2, default=(0, 1), metavar=("FROM", "TO"))
    parser.add_argument("--outputs", type=Path, default=OUTPUTS)
    options = parser.parse_args()
    folder = options.folder or model_folder(options.model)
    if options.url:
        llm = OpenAIBackend(
            models.deployment(folder, backend="openai", url=options.url, **options.row)
        )
    else:
        llm = models.engine(folder, **options.row)
    with closing(llm):
        for number in range(*options.sets):
            store(llm, options.name, number, options.outputs / options.model)


if __name__ == "__main__":
    main()
