"""The time of one audit, and of the oracle's part in it: python -m benchmarks.audit.cost"""

import json
import time
from contextlib import contextmanager

from pytest_trtllm.runner.checker import Checker

from ..setting import arguments, cases_of, session_for


def main():
    """Audit the embedded engine through the product's own workers, and print a row of timings."""
    options = arguments(__doc__, "llama-8b-random").parse_args()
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
        [case] = cases_of(session, options, [("audit", {})], dtype="bfloat16")
        verdict, result = Checker(session, 1, "").check(session.llm(case.spec), case.task)
    row = {"model": options.model, "device": result.device, "status": verdict.status}
    row |= {"summary": verdict.summary, "tokens": result.tokens, "check": result.seconds}
    print(json.dumps(row | {name: round(value, 1) for name, value in seconds.items()}))


if __name__ == "__main__":
    main()
