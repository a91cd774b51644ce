"""Audit the runs in queue folders: python -m benchmarks.audit.judge QUEUE --results ROWS.jsonl

Each gets the largest share of the false alarms that a check can have. Several of these processes
can share a queue. The search for the name of a large fault is left out, as it changes no verdict.
"""

import argparse
import json
import time
import traceback
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import torch

from pytest_trtllm import Audit
from pytest_trtllm.backends.oracle import reading
from pytest_trtllm.backends.oracle.backend import OracleBackend
from pytest_trtllm.backends.transformers.continuation import top_logprobs
from pytest_trtllm.core.frozen import thaw
from pytest_trtllm.core.generation import Request
from pytest_trtllm.core.llm import EngineInfo
from pytest_trtllm.core.parts import CHANNELS, DAMAGE, GAINS
from pytest_trtllm.gates import distance
from pytest_trtllm.pool.resolver import for_oracle
from pytest_trtllm.runner.checker import FALSE_ALARMS_PER_RUN
from pytest_trtllm.runner.flow import examine
from pytest_trtllm.store.references import Reference
from pytest_trtllm.tasks.audit.scoring import LOGPROBS
from pytest_trtllm.tasks.audit.sensitivity import visible_errors
from pytest_trtllm.tasks.task import JudgeInputs
from tests.support import models
from tests.support.bench import context_of

from ..provenance import append_row
from . import faults, rivals

# A fault's own drift is measured on this many of the requests.
_MEASURED_REQUESTS = 12
_KINDS = GAINS, [DAMAGE], [CHANNELS]


class Replay:
    """An engine that answers with a queued run's outputs."""

    def __init__(self, deployment, outputs):
        self.deployment, self._outputs = deployment, outputs
        self.info = EngineInfo(
            backend="replay",
            device="",
            precision=deployment.declared_precision,
            features=["logprobs", "temperature", "ignore_eos"],
            max_logprobs=LOGPROBS,
        )

    def generate(self, requests):
        """Return the outputs, with just the fields that an audit reads."""
        return [
            SimpleNamespace(
                prompt_token_ids=prompt, token_ids=tokens, logprobs=list(map(dict, steps))
            )
            for prompt, tokens, steps in self._outputs
        ]


@lru_cache(2)
def oracle_of(folder, checkpoint, declared, device, memory):
    """Return a queued run's deployment and its loaded oracle. `declared` is JSON."""
    fields = json.loads(declared) | ({"checkpoint": checkpoint} if checkpoint else {})
    deployment = models.deployment(Path(folder), device=device, **fields)
    deployment = models.with_weights(deployment, checkpoint or folder)
    return deployment, OracleBackend(for_oracle(deployment, deployment.oracle_can_simulate), memory)


@lru_cache(1)
def float32_engine(folder, device):
    """Return the embedded engine on the model in float32."""
    return models.engine(Path(folder), dtype="float32", device=device).engine


@torch.no_grad()
def drift_alone(run, fault, scored, device):
    """Return the mean drift that the fault causes in float32, over the same steps' noise floor."""
    engine, requests = float32_engine(run["folder"], device), scored[:_MEASURED_REQUESTS]
    config = json.loads(Path(run["folder"], "config.json").read_text())
    rows = [reading.teacher_forced(engine.row(Request(r.prompt)), r.tokens) for r in requests]
    with faults.planted(engine.model, fault, config):
        logits = reading.in_one_pass(engine, rows)
    drifts = [
        distance.drift(distance.top(expected), token, actual, "top-k")
        for request, row in zip(requests, logits, strict=True)
        for expected, token, actual in zip(
            request.expected,
            request.tokens,
            top_logprobs(row.log_softmax(-1), request.tokens, LOGPROBS),
            strict=True,
        )
    ]
    return fmean(drifts) / fmean(floor for request in requests for floor in request.floors)


def row_of(run, options):
    """Audit one queued run, and return its row of results."""
    declared = json.dumps(run["declared"])
    deployment, oracle = oracle_of(
        run["folder"], run["checkpoint"], declared, options.device, options.memory
    )
    oracle.jobs.results.clear()
    oracle.jobs.journal.clear()
    context = replace(
        context_of(deployment), load_oracle=lambda: nullcontext(oracle), search_seconds=0
    )
    steps = len(run["outputs"][0][1])
    task = Audit(run["prompts"], max_new_tokens=steps, requests=len(run["prompts"])).bind(context)
    inputs = JudgeInputs(Reference((), {}, {}), None, FALSE_ALARMS_PER_RUN)
    started = time.monotonic()
    check = examine(Replay(deployment, run["outputs"]), task, inputs)
    verdict, audit = check.verdict(), check.measured.output
    row = {key: run[key] for key in ("name", "number", "engine", "fault")}
    row |= {
        "status": verdict.status,
        "rules": [finding["rule"] for finding in verdict.data["findings"]],
        "summary": verdict.summary,
        "seconds": round(time.monotonic() - started, 1),
    }
    if not audit or not audit.search:
        return row
    figures = thaw(verdict.data["audit"])
    suspects = figures["suspects"][:1]
    row |= {key: figures[key] for key in ("tokens", "drift", "floor", "visible")}
    row |= {
        "suspects": suspects,
        "estimated shares": [round(max(audit.search.by_layer(*kinds)), 4) for kinds in _KINDS],
        "excess": round(audit.search.excess, 3),
        "not rounded": audit.not_rounded,
        "KL": float(f"{rivals.mean_kl(audit.requests):.4g}"),
        "DiFR": float(f"{rivals.token_difr(audit.requests):.4g}"),
    }
    if "layer" in run["fault"]:
        fault = faults.Fault(**run["fault"])
        visible = {(p.layer, p.name): e for p, e in visible_errors(audit.search).items()}
        row["visible there"] = round(visible.get((fault.layer, fault.name), 99), 3)
        if not run["checkpoint"]:
            row["in float32"] = round(drift_alone(run, fault, audit.requests, options.device), 2)
    return row


def taken(queues, patience):
    """Yield the queues' runs, each to one process only, until none has come for `patience` s.

    An earlier queue goes first, so that a process seldom has to load another model.
    """
    last = time.monotonic()
    while True:
        waiting = [path for queue in queues for path in sorted(queue.glob("*.json"))]
        if waiting:
            with suppress(FileNotFoundError):
                yield json.loads(waiting[0].rename(waiting[0].with_suffix(".taken")).read_text())
            last = time.monotonic()
        elif time.monotonic() - last >= patience:
            return
        else:
            time.sleep(0.1)


def main():
    """Append a row to the results for each queued run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("queues", type=Path, nargs="+")
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--memory", type=float, help="as --trtllm-oracle-memory")
    parser.add_argument("--patience", type=float, default=0, help="seconds to wait for a run")
    options = parser.parse_args()
    for run in taken(options.queues, options.patience):
        try:
            row = row_of(run, options)
        except Exception as error:
            # A run that cannot be judged counts against the audit, and the others go on.
            traceback.print_exc()
            row = {key: run[key] for key in ("name", "number", "engine", "fault")}
            row |= {"status": "error", "summary": repr(error)[:200], "seconds": 0}
        append_row(options.results, row)
        print(row["name"], row["fault"], row["status"], row["summary"], row["seconds"], flush=True)


if __name__ == "__main__":
    main()
