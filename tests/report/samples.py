"""Results as the gates make them, with no engine."""

from pytest_trtllm.core.frozen import thaw
from pytest_trtllm.core.verdict import Result
from pytest_trtllm.gates import drift, paired, similarity
from pytest_trtllm.gates.tracks import Step, Track
from pytest_trtllm.report.results import Run

FLOOR = 0.01
MARKUP = (
    "</pre></details><script>document.title='taken'</script><img src=x onerror=alert(1)>"
    "\"'><a href=x>&amp;<style>*{display:none}</style><!-- ` `` \\| | **bold** [link](x) "
    "![image](x) @someone #12 www.example.invalid ${{ secrets.KEY }} ##[error]\n"
    "::error::\r\n\n# heading\x1b[2J\x00\u202e\ud800"
)


def result_of(verdict, name="a", basis="gate", **fields):
    known = {"model": name, "configuration": "float16", "task": verdict.gate, "case": name}
    known |= {"backend": "transformers", "device": "cpu", "provenance": {"decided_by": basis}}
    return Result(**thaw(verdict) | known | fields)


def run_of(*results, **fields):
    planned = [result.case for result in results]
    return Run(list(results), **{"planned": planned, "complete": True, **fields})


def drifted(times, spell=str, name="request", logprob=-0.1):
    """Twelve requests at about `times` the floor."""

    def step(request, at):
        size, phase = times * FLOOR * (1 + request / 200), "decode" if at else "prefill"
        return Step(at, phase, at, at, {at: -0.1}, {at: logprob}, size, FLOOR, FLOOR)

    tracks = [Track(f"{name} {n}", [step(n, at) for at in range(36)], 1) for n in range(12)]
    return drift.judge(tracks, drift.Rules("float16", "top-k", 0.001, spell))


def texts(expected, actual, threshold=0.8):
    return similarity.judge([similarity.Sample("request 0", expected, actual)], threshold)


def scores(before, after, names=()):
    verdict = paired.judge(before, after, paired.Metric("score"), 0, 0.001, names)
    return type(verdict)(**thaw(verdict) | {"data": {**verdict.data, "names": names}})


def marked_up():
    """A run with MARKUP wherever there is text."""
    names = ("test", "case", "model", "configuration", "task", "backend", "device")
    everywhere = dict.fromkeys(names, MARKUP)
    everywhere["provenance"] = {
        name: {MARKUP: MARKUP} for name in ("versions", "options", "settings")
    }
    verdicts = (
        drifted(3, lambda _: MARKUP, MARKUP),
        texts("plain words", MARKUP),
        scores([50.0] * 30, [10.0] * 30, [MARKUP] * 30),
    )
    odd = Result(status=MARKUP, summary=MARKUP, details=[MARKUP], **everywhere)
    results = (*(result_of(verdict, **everywhere) for verdict in verdicts), odd)
    return run_of(*results, notes=[MARKUP], started=MARKUP, limits={MARKUP: MARKUP})
