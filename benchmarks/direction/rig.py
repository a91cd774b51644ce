"""`short` on one model in this process. References and measurements are kept in the cache."""

import gc
import io
import json
import pickle
import tempfile
from pathlib import Path

from pytest_trtllm import Drift
from pytest_trtllm.backends.transformers.synthetic import synthesize
from pytest_trtllm.core.settings import Settings, default_cache
from pytest_trtllm.runner.flow import Examination
from pytest_trtllm.store.models import Models
from pytest_trtllm.tasks.task import JudgeInputs
from tests.support.bench import ALPHA, Bench
from tests.support.models import ROOT

from ..setting import MODELS

RESULTS = Path(__file__).parent / "results"


def kept(name, make):
    """So that judging again costs no engine. Only this program writes these files."""
    path = default_cache() / "benchmarks" / "direction" / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(make()))
    return pickle.loads(path.read_bytes())


def folder_of(model):
    row = MODELS[model]
    if not row.get("no_weights"):
        return Models(Settings(), io.StringIO()).locate(row["model"], row["revision"])
    folder = default_cache() / "benchmarks" / model
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = tempfile.mkdtemp(dir=folder.parent)
        synthesize(str(ROOT / row["model"]), None, False, draft)
        Path(draft).rename(folder)
    return folder


class Rig:
    def __init__(self, given, task=None, dtypes=None):
        task, dtypes = task or Drift.short(), dtypes or [given.dtype]
        self.given, self.name = (
            given,
            f"{given.model}-{given.device}-{task.name}-{'-'.join(dtypes)}",
        )
        folder = folder_of(given.model)
        self.bench = kept(
            self.name, lambda: Bench(folder, task, dtypes=dtypes, device=given.device)
        )

    def run(self, name, engine, alpha=ALPHA):
        """`engine` makes one. Returns the examination, and the tokens that it generated."""

        def measure():
            # The engine before this one.
            gc.collect()
            llm, tokens = engine(), []
            run = llm.run

            def counting(requests):
                outputs = run(requests)
                tokens.extend(len(output.token_ids) for output in outputs)
                return outputs

            llm.run = counting
            return self.bench.examine(llm).measured, sum(tokens)

        measured, tokens = kept(f"{self.name}-{name}", measure)
        inputs = JudgeInputs(self.bench.reference, None, alpha)
        return Examination(self.bench.task, measured, inputs), tokens

    def write(self, file, row):
        """In place of an earlier row of that name."""
        given = self.given
        row = {"model": given.model, "dtype": given.dtype, "device": given.device, **row}
        path = given.results / file / f"{given.model}-{given.device}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
        by_name = {(one["name"], one["dtype"]): one for one in (*rows, row)}
        path.write_text("".join(json.dumps(one) + "\n" for one in by_name.values()))
        print(*row.values(), flush=True)
