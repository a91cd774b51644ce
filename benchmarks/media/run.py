"""Check a model of images or speech, an embedding model or a reranker, healthy and with faults.

python -m benchmarks.media.run openai/whisper-tiny --dtype float16

It stores a row for each verdict. All runs in this process. With --url the engine is that vLLM
server, which must have been started as `faulty_vllm` says.
"""

import argparse
import io
import json
import shutil
import tempfile
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

from benchmarks.provenance import append_row
from pytest_trtllm import Audit, Drift
from pytest_trtllm.backends.transformers.faults import audio, images, pooling
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.formats.model_config import read_shape
from pytest_trtllm.formats.model_kinds import read_pooling
from pytest_trtllm.gates.rules import deciding_finding
from pytest_trtllm.store.models import Models
from tests.support import encoders
from tests.support.bench import Bench

from . import faulty_images, faulty_vllm

RESULTS = Path(__file__).parent / "results"
HEALTHY = "none"


def bench_for(folder, arguments):
    """Return the model's task with a reference that the oracle has just recorded."""
    dtype, device = arguments.dtype, arguments.device
    if read_pooling(folder.name, folder):
        return encoders.PoolingBench(folder, dtypes=(dtype,), device=device)
    task = Audit.bundled() if arguments.audit else Drift.short()
    if read_shape(folder).takes_audio:
        task = task.on_clips()
    return Bench(folder, task, dtypes=(dtype,), dtype=dtype, device=device)


def all_cases(folder, suite, url):
    """Return the names of the healthy runs and of the faults, for a suite on one of the engines."""
    if suite in ("drift", "audit") and read_shape(folder).takes_images:
        return [HEALTHY, *(faulty_images.VARIANTS if url else ()), *images.FAULTS]
    if not url:
        return [HEALTHY, *pooling.FAULTS.get(suite, audio.FAULTS)]
    variants = faulty_vllm.AUDIO_VARIANTS if suite == "drift" else ()
    return [HEALTHY, *variants, *faulty_vllm.FAULTS[suite]]


def with_prefix(folder, scratch):
    """Return a copy of an embedding model that has a prompt for queries, as E5 and BGE have."""
    copy = Path(shutil.copytree(folder, Path(scratch, "model")))
    prompts = {"prompts": {"query": "query: "}}
    (copy / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    return copy


def plant(url, case):
    """Have the server take this fault or variant in place of its last one."""
    urlopen(f"{url}/fault?{urlencode({'name': case})}", data=b"").close()


def examined(bench, case, arguments):
    """Return the measurements of an engine that has the fault or the variant `case`."""
    if arguments.url:
        plant(arguments.url, case)
        fields = {"backend": "openai", "url": arguments.url, "device": "auto"}
    else:
        fields = {"device": arguments.device, "options": {} if case == HEALTHY else {"fault": case}}
    with closing(encoders.engine(bench.folder, dtype=arguments.dtype, **fields)) as engine:
        return bench.examine(engine) if isinstance(bench, Bench) else bench.run(engine)


def store(run, case, arguments):
    """Add the row for a run's verdict to the results, and return the verdict."""
    verdict, is_variant = run.verdict(), case in faulty_vllm.VARIANTS
    row = {
        "model": Path(arguments.model).name,
        "engine": "vLLM" if arguments.url else "embedded",
        "dtype": arguments.dtype,
        "suite": run.task.gate,
        "fault": None if is_variant or case == HEALTHY else case,
        "variant": case if is_variant else None,
        "status": verdict.status,
        "rule": deciding_finding(run.findings).rule,
        "summary": verdict.summary,
        "named": verdict.data.get("fault"),
    }
    if stages := verdict.data.get("stages"):
        row["drift by stage"] = {name: stage.get("measured") for name, stage in stages.items()}
    append_row(arguments.out, row, **run.measured.info.versions)
    return verdict


def main():
    """Run the checks that the command line asks for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--audit", action="store_true", help="run audit, and not drift")
    parser.add_argument("--url", help="a vLLM server to check, in place of the embedded engine")
    parser.add_argument("--cases", help="faults, none or variants, with commas; by default all")
    parser.add_argument("--out", type=Path, default=RESULTS / "audio-and-pooling.jsonl")
    arguments = parser.parse_args()

    folder = Models(Settings(), io.StringIO()).locate(arguments.model)
    bench = bench_for(folder, arguments)
    cases = all_cases(folder, bench.task.gate, arguments.url)
    for case in arguments.cases.split(",") if arguments.cases else cases:
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            needs_prefix = case == "no-prefix"
            used = bench_for(with_prefix(folder, scratch), arguments) if needs_prefix else bench
            verdict = store(examined(used, case, arguments), case, arguments)
        print(f"{case} ({time.monotonic() - started:.0f} s): {verdict.status}")
        print(verdict.summary, *verdict.details, sep="\n  ", flush=True)
    if arguments.url:
        plant(arguments.url, HEALTHY)


if __name__ == "__main__":
    main()
