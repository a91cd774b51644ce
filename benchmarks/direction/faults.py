"""The numerical faults on `short`, judged with and without signatures.

python -m benchmarks.direction.faults --model SmolLM2-135M
"""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

from pytest_trtllm.commands.faults import FAULTS
from pytest_trtllm.core.errors import Unsupported
from pytest_trtllm.gates import distance

from ..setting import arguments
from .rig import RESULTS, Rig

# The probe of a fault's own kind, where there is one.
PROBE_OF = {
    "attention-scale": "attention-scale",
    "attention-scale-1": "attention-scale",
    "rope-base": "rope-base",
    "rope-base-10": "rope-base",
    "norm-epsilon": "norm-epsilon",
    "embedding-scale": "embedding-scale",
    "decode-position": "position",
    "fp8-kv-cache": "fp8-kv",
    "int8-kv-cache": "int8-kv",
}
NUMERICAL = [
    fault.name
    for fault in FAULTS
    if fault.suite == "drift" and not fault.needs and fault.name not in ("nan", "wrong-token")
]


def parser_of(description):
    """Return a parser with the options that these benchmarks share."""
    parser = arguments(description, "SmolLM2-135M")
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--results", type=Path, default=RESULTS, metavar="DIR")
    return parser


def mean_drift(run):
    """Return an examined run's mean drift from the oracle, by top-k logprobs."""
    steps = [step for request in run.measured.output.stages[""] for step in request.steps]
    return fmean(distance.drift(s.expected, s.token, s.actual, "top-k") for s in steps)


def row_of(rig, name, alone):
    """Check the named fault, or a healthy engine, with and without signatures; return the row.

    With `alone`, a small fault also runs in float32, to measure it without rounding noise.
    """
    fault, dtype = None if name == "healthy" else name, rig.options.dtype
    run, tokens = rig.run(name, lambda: rig.bench.engine(fault, dtype=dtype))
    verdict, plain = run.verdict(), replace(run.inputs.reference, signatures={})
    row = {
        "name": name,
        "status": verdict.status,
        "by size": replace(run, inputs=replace(run.inputs, reference=plain)).verdict().status,
        "named": verdict.data.get("fault"),
        "ratio": round(verdict.data.get("drift", 0) / verdict.data.get("floor", 1), 2),
        "tokens": tokens,
        "summary": verdict.summary,
    }
    if not fault:
        return row | {
            "seen": [line for line in verdict.details if "seen" in line or "looked" in line]
        }
    # A half run at 1.3 floors or more is certainly over a fifth of one in float32.
    if alone and row["ratio"] < 1.3:
        exact, _ = rig.run(f"{name}-float32", lambda: rig.bench.engine(fault))
        row["in float32"] = round(mean_drift(exact) / verdict.data["floor"], 2)
    return row


def main():
    """Check a healthy engine and each numerical fault, and store a row for each."""
    parser = parser_of(__doc__)
    parser.add_argument("--only", help="names of faults, or `healthy`, with commas")
    parser.add_argument("--half-only", action="store_true", help="leave out the float32 runs")
    options = parser.parse_args()
    rig = Rig(options)
    for name in options.only.split(",") if options.only else ["healthy", *NUMERICAL]:
        try:
            rig.write("faults", row_of(rig, name, not options.half_only))
        except Unsupported as error:
            print(f"{name}: {error}", flush=True)


if __name__ == "__main__":
    main()
