"""Recording and checking at users' sizes.

python -m benchmarks.size short streamed all checks prompt --model llama-8b-random --device cuda

Each recording starts from no reference, with the weights on disk and hashed. Its time includes the
worker's start and the load.
"""

import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from pytest_trtllm import Drift
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.runner.checker import Checker
from pytest_trtllm.runner.session import Session
from pytest_trtllm.tasks.drift.oracle_paths import oracle_logprobs

from .detection import rivals
from .setting import arguments, cases_of

GB = 1e9 / 2**30
SHORT = [("drift", {})]


class Runs:
    def __init__(self, given, folder):
        self.given, self.folder, self.kept = given, Path(folder), {}
        self.suites = [(n, {"max_length": 8192} if n == "long" else {}) for n in given.suites]

    def session(self, name, **settings):
        places = {"references": [self.folder / name], "datasets": self.given.datasets}
        return closing(Session(Settings(record=True, **places, **settings), sys.stderr))

    def cases(self, session, suites, **fields):
        fields |= {"dtype": self.given.dtype, "layers": self.given.layers}
        return cases_of(session, self.given, suites, **fields)

    def recorded(self, name, suites, task=None, **settings):
        with self.session(name, **settings) as session:
            cases = [replace(case, task=task or case.task) for case in self.cases(session, suites)]
            for case in cases:
                session.expect(case.spec, case.task)
            model = session.resolver.model_dir(cases[0].spec)
            # The hash of a file that was written a moment ago is not kept.
            time.sleep(3)
            session.pool.fingerprints.model(model)
            checker, started = Checker(session, 20, ""), time.monotonic()
            for case in cases:
                llm = session.llm(case.spec)
                found = checker.reference(llm, *session.bind(llm.deployment, case.task))
            self.kept[name] = time.monotonic() - started, found
            print(f"{name}: recorded in {self.kept[name][0]:.1f} s", flush=True)

    def short(self):
        self.recorded("short", SHORT)

    def all(self):
        self.recorded("all", self.suites)

    def streamed(self):
        self.recorded("streamed", SHORT, oracle_memory=self.given.cap * GB)
        if "short" in self.kept:
            (fast, whole), (slow, streamed) = self.kept["short"], self.kept["streamed"]
            rows = zip(
                map(oracle_logprobs, whole.rows), map(oracle_logprobs, streamed.rows), strict=True
            )
            steps = [pair for both in rows for pair in zip(*both, strict=True)]
            apart = max(abs(a[t] - b.get(t, np.inf)) for a, b in steps for t in list(a)[:10])
            floors = [_floor(one, self.given.dtype) for one in (whole, streamed)]
            print(f"{slow / fast:.1f}x as long; logprobs {apart:.2g} apart; floors {floors}")

    def prompt(self):
        ids = np.random.default_rng(0).integers(256, size=32768).tolist()
        self.recorded("prompt", SHORT, Drift([ids], max_new_tokens=24), oracle_memory=40 * GB)

    def checks(self):
        """After `all`. Loading is left out on both sides."""
        with self.session("all") as session:
            checker, total = Checker(session, 20, ""), 0.0
            cases = self.cases(session, self.suites, max_batch_size=128)
            for case in sorted(cases, key=lambda case: case.spec.key):
                session.release(case.spec)
                (llm := session.llm(case.spec)).generate([(1, 2, 3)])
                _, result = checker.check(llm, case.task)
                total += result.seconds
                print(f"{result.task}: {result.status}, {result.seconds:.1f} s", flush=True)
            session.release()
            suite = [("cnn_dailymail", {"samples": rivals.ROUGE_SAMPLES})]
            [case] = self.cases(session, suite, max_batch_size=128, max_num_tokens=1024 * 128)
            (llm := session.llm(case.spec)).generate([(1, 2, 3)])
            task, _ = session.bind(llm.deployment, case.task)
            _, cost = rivals.timed(llm, [item.request for item in task.items])
            print(f"all checks {total:.1f} s; the ROUGE test at batch 128 {cost['seconds']} s")


def _floor(reference, dtype):
    return round(np.mean([row["floors"][dtype]["top-k"] for row in reference.rows]) / 1e6, 4)


if __name__ == "__main__":
    parser = arguments(__doc__, "llama-8b-random")
    every = "short", "streamed", "all", "checks", "prompt"
    suites = "drift", "long", "ragged", "reuse", "pressure", "text", "sampler"
    parser.add_argument("parts", nargs="+", choices=every)
    parser.add_argument("--suites", nargs="+", default=suites)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--cap", type=float, default=8, help="for `streamed`, in GB")
    with tempfile.TemporaryDirectory() as temporary:
        runs = Runs(parser.parse_args(), temporary)
        for part in runs.given.parts:
            getattr(runs, part)()
