"""The time of one audit, and of the oracle's part in it: python -m benchmarks.audit.cost"""

import time
from contextlib import contextmanager
from pathlib import Path

from pytest_trtllm.runner.checker import Checker

from ..setting import arguments, cases_of, session_for
from ..whole_runs.timing import add_storing_arguments, store


def main():
    """Audit the embedded engine through the product's own workers, and store a row of timings."""
    parser = arguments(__doc__, "llama-8b-random")
    # A server would generate while the oracle is loaded, which would count as the oracle's time.
    parser.set_defaults(url=None)
    parser.add_argument("--folder", type=Path, help="a model's files, in place of --model")
    add_storing_arguments(parser, "whole-runs.jsonl")
    options = parser.parse_args()
    fields = {"dtype": "bfloat16"}
    if options.folder:
        fields |= {"model": str(options.folder.resolve()), "no_weights": False}
    seconds = {}
    with session_for(options) as session:
        load_oracle = session.pool.oracle

        @contextmanager
        def timed_oracle(deployment):
            """Load the oracle as the pool does, and time that and the whole block."""
            session.release()
            started = time.monotonic()
            with load_oracle(deployment) as oracle:
                seconds["oracle's start, load and self-check"] = time.monotonic() - started
                yield oracle
                seconds["oracle in all"] = time.monotonic() - started

        session.pool.oracle = timed_oracle
        [case] = cases_of(session, options, [("audit", {})], **fields)
        verdict, result = Checker(session, 1, "").check(session.llm(case.spec), case.task)
    row = {"work": "audit", "model": result.model, "status": verdict.status}
    row |= {"summary": verdict.summary, "tokens": result.tokens, "check": result.seconds}
    row |= {name: round(value, 1) for name, value in seconds.items()}
    store(options, row)


if __name__ == "__main__":
    main()
