"""Time the runs that have a target, and store a row for each: python -m benchmarks.whole_runs

warm-server  `drift` on a server at --url. --model is its folder, named SmolLM2-135M-Instruct.
export       The comparison of the tensors of --export with those of --model.
sign-off     The default suites' first run on a server of --export, with nothing recorded or cached.
drift        Making random weights for the config in --model, recording `drift` and checking it.
workloads    The same for `long` to 8,192, `ragged`, `reuse`, `pressure` and `sampler`.
make         Write random weights for the config in --config into --model, with --tokenizer's.
record       Record `drift` for that --model, for `verdicts`. No server is needed.
verdicts     `drift`, and it with `audit`, beside the ROUGE test and GSM8K, on its server at --url.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from pytest_trtllm.store.bundled import bundled

from . import rivals
from .timing import ENTRIES, add_storing_arguments, store, timed_run

WORKLOADS = [{"long": {"max_length": 8192}}, "ragged", "reuse", "pressure", "sampler"]
METHODS = ("drift", "drift and audit", "ROUGE", "GSM8K")
ROUNDS = 3


def server_row(options, **keys):
    """Return a config's row for the server at --url."""
    return {"model": options.model, "url": options.url, "dtype": "bfloat16", **keys}


def median_run(folder, row, *flags, entry="pytest-trtllm"):
    """Return the timing of the median one of several runs."""
    runs = [timed_run(folder, row, *flags, entry=entry) for _ in range(ROUNDS)]
    return sorted(runs, key=lambda run: run["seconds"])[ROUNDS // 2]


def warm_server(options, folder):
    """Yield the time of `drift` through each entry, after a run that hashes the weights."""
    name = options.model.name
    shutil.copytree(bundled("references") / name, folder / "references" / name)
    row = server_row(options, suites=["drift"])
    timed_run(folder, row)
    for entry in ENTRIES:
        yield {"entry": entry, **median_run(folder, row, entry=entry)}


def export(options, _):
    """Yield the times of comparing the export's tensors, and of reading them."""
    from . import export_files

    yield from export_files.rows(options.model, options.export)


def sign_off(options, folder):
    """Yield the time of an export's first run."""
    row = server_row(options, checkpoint=options.export)
    yield timed_run(folder, row, "--trtllm-record", *options.flags)


def from_config(options, folder, suites):
    """Return the timing of making weights, recording and checking the embedded engine."""
    row = {"model": options.model, "no_weights": True, "dtype": "bfloat16", "suites": suites}
    flags = "--trtllm-record", "--trtllm-backend=transformers", *options.flags
    return timed_run(folder, row, *flags)


def drift(options, folder):
    """Yield the time of `drift`, from a config alone to the verdict."""
    yield from_config(options, folder, ["drift"])


def workloads(options, folder):
    """Yield the time of the workloads, from a config alone to the verdicts."""
    yield from_config(options, folder, WORKLOADS)


def make(options, _):
    """Write the model that `verdicts` needs, and return no rows.

    Random weights come with a tokenizer of bytes. That would make every prompt four times as long
    as it is in practice, so a trained model's takes its place.
    """
    from pytest_trtllm.backends.transformers.synthetic import synthesize

    options.model.mkdir(parents=True)
    synthesize(str(options.config), options.layers, False, str(options.model))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(options.tokenizer / name, options.model / name)
    config, trained = (
        json.loads((source / "config.json").read_text())
        for source in (options.model, options.tokenizer)
    )
    config |= {key: trained[key] for key in ("bos_token_id", "eos_token_id")}
    (options.model / "config.json").write_text(json.dumps(config))
    return ()


def project_of(options):
    """Return the folder beside --model that keeps its reference from `record` to `verdicts`."""
    return options.model.with_name(f"{options.model.name}-project")


def record(options, _):
    """Record the reference that `verdicts` needs, and return no rows."""
    row = {"model": options.model, "dtype": "bfloat16", "suites": ["drift"]}
    flags = "--trtllm-record", "--trtllm-backend=transformers", *options.flags
    timed_run(project_of(options), row, *flags)
    return ()


def verdicts(options, folder):
    """Yield the time to each method's verdict, on one server, one after the other."""
    project = project_of(options)
    arguments = options.url, options.model, options.datasets, folder, options.limit
    for method in options.methods:
        if method == "drift":
            figures = median_run(project, server_row(options, suites=["drift"]))
        elif method == "drift and audit":
            both = server_row(options, suites=["drift", "audit"])
            figures = timed_run(project, both, *options.flags)
        else:
            rival = {"ROUGE": rivals.rouge, "GSM8K": rivals.gsm8k}[method]
            timing = rival(*arguments)
            figures = {"seconds": timing.seconds, "cpu seconds": timing.cpu_seconds}
            figures["limit"] = options.limit
        yield {"method": method, **figures}


PARTS = {
    part.__name__.replace("_", "-"): part
    for part in (warm_server, export, sign_off, drift, workloads, make, record, verdicts)
}


def main():
    """Run one part, and store each of its rows as soon as it is measured."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=PARTS)
    for name in ("model", "export", "config", "tokenizer", "datasets"):
        parser.add_argument(f"--{name}", type=lambda text: Path(text).absolute())
    parser.add_argument("--url", help="a running vLLM server")
    parser.add_argument("--layers", type=int, help="cut the model that `make` writes")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--limit", type=int, help="cut ROUGE and GSM8K to so many samples")
    parser.add_argument("--flag", dest="flags", action="append", default=[], help="for our runs")
    add_storing_arguments(parser, "whole-runs.jsonl")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for figures in PARTS[options.part](options, Path(folder)):
            row = {"work": options.part, "model": options.model.name, "flags": options.flags}
            store(options, row | figures)


if __name__ == "__main__":
    main()
