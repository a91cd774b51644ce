"""Have one engine answer many audits' requests: python -m benchmarks.audit.sample --help

Each run has fresh prompts, and perhaps a fault. Its outputs go into a queue folder, from which any
number of `benchmarks.audit.judge` processes take them.
"""

import argparse
import json
import random
import time
from contextlib import nullcontext
from dataclasses import asdict
from itertools import chain, zip_longest
from pathlib import Path

from pytest_trtllm.core.atomic import write_bytes
from pytest_trtllm.core.errors import Unsupported
from pytest_trtllm.tasks.audit.scoring import LOGPROBS
from pytest_trtllm.tasks.audit.task import STEPS, USUAL_REQUESTS

from . import faults


class Vllm:
    """vLLM in this process, with the keywords of its `LLM` class in `options`."""

    def __init__(self, folder, options):
        import vllm

        self.version = f"vLLM {vllm.__version__}"
        # A cached prefix would outlast a change of the weights.
        self._llm = vllm.LLM(str(folder), enable_prefix_caching=False, **options)
        [self.model] = self._llm.apply_model(lambda model: model)

    def sample(self, prompts, steps):
        """Return each prompt's ids, sampled tokens, and logprobs as pairs of an id and a value."""
        from vllm import SamplingParams

        settings = SamplingParams(
            temperature=1.0, max_tokens=steps, ignore_eos=True, logprobs=LOGPROBS, detokenize=False
        )
        return [
            (
                list(result.prompt_token_ids),
                list(result.outputs[0].token_ids),
                [
                    [(token, entry.logprob) for token, entry in step.items()]
                    for step in result.outputs[0].logprobs
                ],
            )
            for result in self._llm.generate(prompts, settings, use_tqdm=False)
        ]


class Embedded:
    """The embedded engine, with the keys of a config's row in `options`."""

    def __init__(self, folder, options):
        from tests.support import models

        self.version = "embedded"
        self._backend = models.engine(folder, **options)
        self.model = self._backend.engine.model

    def sample(self, prompts, steps):
        """Return each prompt's ids, sampled tokens, and logprobs as pairs of an id and a value."""
        from pytest_trtllm import Audit

        task = Audit(prompts, max_new_tokens=steps, requests=len(prompts))
        return [
            (out.prompt_token_ids, out.token_ids, [list(step.items()) for step in out.logprobs])
            for out in self._backend.generate(task.requests_for(self._backend.info))
        ]


def parser():
    """Return the parser of this command's arguments."""
    arguments = argparse.ArgumentParser(description=__doc__)
    add = arguments.add_argument
    add("name", help="of this configuration, in the results; it also seeds the prompts")
    add("--folder", type=Path, required=True, help="the model")
    add("--checkpoint", type=Path, help="an export of it, which the engine loads")
    add("--engine", choices=("vllm", "embedded"), default="vllm")
    add("--options", type=json.loads, default={}, help="the engine's, as JSON")
    add("--declared", type=json.loads, default={}, help="further keys of its row, as JSON")
    add("--prompts", type=Path, required=True, help="from benchmarks.audit.prompts")
    add("--queue", type=Path, required=True)
    add("--healthy", type=int, default=0, help="how many runs have no fault")
    add("--first", type=int, default=0, help="the first run's number, which seeds its prompts")
    add("--family", choices=faults.KINDS, default="dense")
    add("--faults", type=int, nargs=2, default=(0, 0), metavar=("FIRST_SEED", "END_SEED"))
    add("--catalogue", default="", help="the embedded engine's own faults, with commas")
    add("--requests", type=int, default=USUAL_REQUESTS)
    add("--steps", type=int, default=STEPS)
    return arguments


def main():
    """Sample the healthy and the faulty runs in turn, and queue each one's outputs."""
    options = parser().parse_args()
    openings = json.loads(options.prompts.read_text())
    config = json.loads((options.folder / "config.json").read_text())
    engine_class = Vllm if options.engine == "vllm" else Embedded
    engine = engine_class(options.checkpoint or options.folder, options.options)
    seeded = [faults.drawn(options.family, seed, config) for seed in range(*options.faults)]
    named = filter(None, options.catalogue.split(","))
    turns = chain.from_iterable(zip_longest([*named, *seeded], ["healthy"] * options.healthy))
    options.queue.mkdir(parents=True, exist_ok=True)
    for number, fault in enumerate(filter(None, turns), options.first):
        prompts = random.Random(f"{options.name} {number}").sample(openings, options.requests)
        is_seeded, started = isinstance(fault, faults.Fault), time.monotonic()
        sampler = engine
        if not is_seeded and fault != "healthy":
            try:
                sampler = Embedded(options.folder, options.options | {"options": {"fault": fault}})
            except Unsupported:
                continue
        with faults.planted(engine.model, fault, config) if is_seeded else nullcontext():
            outputs = sampler.sample(prompts, options.steps)
        run = {
            "name": options.name,
            "number": number,
            "engine": engine.version,
            "fault": asdict(fault) if is_seeded else {"kind": fault},
            "folder": str(options.folder),
            "checkpoint": options.checkpoint and str(options.checkpoint),
            "declared": {"dtype": options.options.get("dtype", "bfloat16"), **options.declared},
            "prompts": prompts,
            "outputs": outputs,
        }
        write_bytes(options.queue / f"{number:04}-{options.name}.json", json.dumps(run).encode())
        print(f"{options.name} {number}: {time.monotonic() - started:.1f} s", flush=True)


if __name__ == "__main__":
    main()
