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
from pytest_trtllm.runner.flow import CheckRun
from pytest_trtllm.store.models import Models
from pytest_trtllm.tasks.task import JudgeInputs
from tests.support.bench import ALPHA, Bench
from tests.support.models import ROOT

from ..provenance import KEY, made_with
from ..setting import MODELS

RESULTS = Path(__file__).parent / "results"


def kept(name, make, folder=None):
    """Return the value cached under this name, calling `make` for it the first time.

    So judging again costs no engine. Only the benchmarks write these files. `folder` replaces the
    usual one in the cache, which is the commit's own, so that no row rests on an earlier oracle.
    """
    commit = made_with()[KEY]["commit"]
    path = (folder or default_cache() / "benchmarks" / f"direction-{commit}") / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(make()))
    return pickle.loads(path.read_bytes())


def folder_of(model):
    """Return the folder of a benchmark model, writing random weights if it has none."""
    row = MODELS[model]
    if not row.get("no_weights"):
        return Models(Settings(), io.StringIO()).locate(row["model"], row["revision"])
    folder = default_cache() / "benchmarks" / model
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        temporary = tempfile.mkdtemp(dir=folder.parent)
        synthesize(str(ROOT / row["model"]), None, False, temporary)
        Path(temporary).rename(folder)
    return folder


class Rig:
    """A task on one model with its reference, which caches measurements and stores result rows."""

    def __init__(self, options, task=None, dtypes=None):
        task, dtypes = task or Drift.short(), dtypes or [options.dtype]
        self.options, self.name = (
            options,
            f"{options.model}-{options.device}-{task.name}-{'-'.join(dtypes)}",
        )
        folder = folder_of(options.model)
        self.bench = kept(
            self.name, lambda: Bench(folder, task, dtypes=dtypes, device=options.device)
        )

    def run(self, name, engine, alpha=ALPHA):
        """Return the examination of an engine, and the number of tokens that it generated.

        `engine` is a function that loads it, which is only called if `name` is not cached.
        """

        def measure():
            """Load the engine and return its measurements, with the count of generated tokens."""
            # The engine before this one.
            gc.collect()
            llm, tokens = engine(), []
            run = llm.run

            def counting(requests):
                """Run the requests on the engine, and count the tokens of their outputs."""
                outputs = run(requests)
                tokens.extend(len(output.token_ids) for output in outputs)
                return outputs

            llm.run = counting
            return self.bench.examine(llm).measured, sum(tokens)

        measured, tokens = kept(f"{self.name}-{name}", measure)
        inputs = JudgeInputs(self.bench.reference, None, alpha)
        return CheckRun(self.bench.task, measured, inputs), tokens

    def write(self, file, row, **engine_versions):
        """Store a result row in the folder `file`, in place of one with its name and dtype."""
        options = self.options
        row = {"model": options.model, "dtype": options.dtype, "device": options.device, **row}
        path = options.results / file / f"{options.model}-{options.device}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
        by_name = {
            (stored["name"], stored["dtype"]): stored
            for stored in (*rows, row | made_with(**engine_versions))
        }
        path.write_text("".join(json.dumps(stored) + "\n" for stored in by_name.values()))
        print(*row.values(), flush=True)
