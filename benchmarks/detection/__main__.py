"""Our gates and four other methods on the catalogue: python -m benchmarks.detection

Each row is appended to --results as it ends, and a row that is there is not run again. The ROUGE
test takes longer than all the rest, so it runs apart, with --rouge, and has a file of its own.
`python -m benchmarks.detection.tables` sums them up.
"""

import functools
from pathlib import Path

from pytest_trtllm.commands.faults import FAULTS
from pytest_trtllm.core.precision import DTYPES

from ..provenance import append_row
from ..setting import arguments, session_for
from .experiment import Experiment, RougeExperiment
from .harmless import HARMLESS
from .tables import RESULTS, read_rows


def main():
    """Run each healthy, faulty and harmless case that has no row yet, and append its row."""
    parser = arguments(__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="float16")
    parser.add_argument("--rouge", action="store_true", help="run only the ROUGE test; needs a GPU")
    parser.add_argument("--only", help="names of faults and changes, or `healthy`, with commas")
    parser.add_argument("--short", action="store_true", help="only `short`, and its own faults")
    parser.add_argument("--part", default="1/1", metavar="I/N", help="run every N-th row")
    parser.add_argument("--results", type=Path, default=RESULTS, metavar="DIR")
    options = parser.parse_args()
    path = options.results / f"{options.device}{'-rouge' if options.rouge else ''}.jsonl"
    setting = {"model": options.model, "dtype": options.dtype, "device": options.device}
    faults = [fault for fault in FAULTS if fault.suite == "drift" or not options.short]
    part, parts = map(int, options.part.split("/"))
    with session_for(options, [options.dtype], uses_bundled=False) as session:
        experiment = (RougeExperiment if options.rouge else Experiment)(session, options)
        work = [
            ("healthy", "healthy", experiment.healthy),
            *(("fault", f.name, functools.partial(experiment.fault, f)) for f in faults),
            *(("harmless", c.name, functools.partial(experiment.harmless, c)) for c in HARMLESS),
        ]
        for kind, name, run in work[part - 1 :: parts]:
            done = {row["name"] for row in read_rows(path) if setting.items() <= row.items()}
            wanted = name not in done and (not options.only or name in options.only.split(","))
            if wanted and (outcome := run()):
                append_row(path, {**setting, "kind": kind, "name": name, **outcome})
                alarms = [method for method, m in outcome.get("methods", {}).items() if m["alarm"]]
                print(f"{name}: {outcome.get('absent') or alarms}", flush=True)


if __name__ == "__main__":
    main()
