"""Two ratios on one loaded engine: python -m benchmarks.speed --device cuda

A verdict on `short` against TensorRT-LLM's ROUGE test, and a check at production lengths against
bare `generate` calls on the same requests, inside this process with no worker between.
"""

import random
import time
from dataclasses import replace
from statistics import median

from pytest_trtllm import Drift
from pytest_trtllm.backends.transformers.backend import TransformersBackend
from pytest_trtllm.runner.checker import Checker

from .detection import rivals
from .setting import arguments, cases_of, session_for

PROMPTS, READ, WRITTEN = 24, 1024, 256


def seconds(call, *arguments):
    started = time.monotonic()
    call(*arguments)
    return time.monotonic() - started


def against_rouge(session, checker, given, **limits):
    suites = [("drift", {}), ("cnn_dailymail", {"samples": rivals.ROUGE_SAMPLES})]
    short, articles = cases_of(session, given, suites, dtype=given.dtype, **limits)
    llm = session.llm(short.spec)
    _, result = checker.check(llm, short.task)
    ours = median(seconds(checker.check, llm, short.task) for _ in range(given.rounds))
    task, _ = session.bind(llm.deployment, articles.task)
    _, cost = rivals.timed(llm, [item.request for item in task.items])
    print(
        f"batches of {llm.info.max_batch_size} on {llm.info.device}: short {result.status}, "
        f"{result.tokens} tokens, {ours:.2f} s; the ROUGE test's generation {cost['tokens']} "
        f"tokens, {cost['seconds']} s: {cost['seconds'] / ours:.1f} times as long",
        flush=True,
    )
    session.release()


def against_bare(session, checker, given):
    [case] = cases_of(session, given, [("drift", {})], dtype=given.dtype, max_num_tokens=32768)
    draw = random.Random(0)
    prompts = [[draw.randrange(256) for _ in range(READ)] for _ in range(PROMPTS)]
    task = Drift(prompts, max_new_tokens=WRITTEN, name="production")
    llm, batches = session.llm(case.spec), []
    generate = llm.generate
    llm.generate = lambda requests: batches.append(requests) or generate(requests)
    _, result = checker.check(llm, task)
    llm.generate = generate
    bare = TransformersBackend(replace(llm.deployment, spec=case.spec))

    def replay():
        for batch in batches:
            bare.generate(batch)

    replay()
    # In turns, as a machine's speed wanders.
    pairs = [(seconds(checker.check, llm, task), seconds(replay)) for _ in range(given.rounds)]
    whole, engine = map(median, zip(*pairs, strict=True))
    shares = ", ".join(f"{1 - bare / checked:.1%}" for checked, bare in pairs)
    print(
        f"{PROMPTS} prompts of {READ} + {WRITTEN} tokens: {result.status}, {result.tokens} tokens; "
        f"the check {whole:.3f} s, bare {engine:.3f} s: our share in each round is {shares}"
    )


def main():
    parser = arguments(__doc__, "llama-1b-random")
    parser.add_argument("--dtype", default="float16")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", type=int, nargs="*", default=(32, 128), help="for ROUGE")
    given = parser.parse_args()
    with session_for(given, [given.dtype]) as session:
        checker = Checker(session, 11, "run it again")
        for size in given.batches:
            against_rouge(session, checker, given, max_batch_size=size, max_num_tokens=1024 * size)
        against_bare(session, checker, given)


if __name__ == "__main__":
    main()
