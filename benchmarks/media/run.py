"""Check one model on the embedded engine or on a server, and store a row for each verdict.

python -m benchmarks.media.run openai/whisper-tiny --dtype bfloat16 --faults none,aliasing
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.provenance import append_row

RESULTS = Path(__file__).parent / "results"
HEALTHY = "none"


def verdicts(rows, references):
    """Run a config of these rows as a user would, and return the results of its checks."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "accuracy.yaml").write_text(json.dumps({"models": rows}))
        flags = ["--trtllm-config=accuracy.yaml", "--trtllm-record", "--trtllm-report=report"]
        # Naming a fault changes no verdict.
        flags.append("--trtllm-search-timeout=0")
        command = [sys.executable, "-m", "pytest_trtllm.cli", "run", "-q", "--tb=short", *flags]
        subprocess.run([*command, f"--trtllm-references={references}"], cwd=folder, check=False)
        return json.loads(Path(folder, "report", "results.json").read_text())["results"]


def main():
    """Run the checks that the command line asks for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dtype", required=True)
    parser.add_argument("--suites", help="by default, the model's default suite")
    parser.add_argument("--url", help="a vLLM server to check, in place of the embedded engine")
    parser.add_argument(
        "--faults",
        default=HEALTHY,
        help="the faults to plant in the embedded engine, or the one that the server has",
    )
    parser.add_argument("--references", type=Path, default=Path("media-references"))
    parser.add_argument("--out", type=Path, default=RESULTS / "audio.jsonl")
    arguments = parser.parse_args()

    model = Path(arguments.model).absolute() if Path(arguments.model).is_dir() else arguments.model
    base = {"model": str(model), "dtype": arguments.dtype}
    if arguments.suites:
        base["suites"] = arguments.suites.split(",")
    faults = arguments.faults.split(",")
    if arguments.url:
        rows = [base | {"url": arguments.url}]
    else:
        rows = [
            base
            | {"backend": "transformers", "options": {"fault": fault} if fault != HEALTHY else {}}
            for fault in faults
        ]
    for result in verdicts(rows, arguments.references.absolute()):
        fault = faults[0] if arguments.url else planted_in(result, faults)
        versions = result["provenance"].get("versions", {})
        row = {
            "model": Path(arguments.model).name,
            "engine": "vLLM" if arguments.url else "embedded",
            "dtype": arguments.dtype,
            "suite": result["gate"],
            "fault": None if fault == HEALTHY else fault,
            "status": "passed" if result["status"] == "recorded" else result["status"],
            "rule": next((each["rule"] for each in result["data"].get("findings", ())), None),
            "summary": result["summary"],
        }
        append_row(arguments.out, row, **versions)


def planted_in(result, faults):
    """Return the fault in the options of the engine that a result is about."""
    return result["provenance"].get("options", {}).get("fault", HEALTHY)


if __name__ == "__main__":
    main()
