"""Results as the gates make them, with no engine."""

from statistics import fmean

from pytest_trtllm.core.frozen import thaw
from pytest_trtllm.core.statistics.scores import MetricDefinition, PairedStats, PlannedLook
from pytest_trtllm.core.verdict import Result
from pytest_trtllm.gates import paired
from pytest_trtllm.gates.rules import decide, note
from pytest_trtllm.report.results import RunResults
from pytest_trtllm.tasks.drift.steps import ComparedRequest, Step
from pytest_trtllm.tasks.similarity import rules as similarity
from tests.support import drifts

FLOOR = 0.01
MARKUP = (
    "</pre></details><script>document.title='taken'</script><img src=x onerror=alert(1)>"
    "\"'><a href=x>&amp;<style>*{display:none}</style><!-- ` `` \\| | **bold** [link](x) "
    "![image](x) @someone #12 www.example.invalid ${{ secrets.KEY }} ##[error]\n"
    "::error::\r\n\n# heading\x1b[2J\x00\u202e\ud800"
)


def result_of(verdict, name="a", **fields):
    known = {"model": name, "configuration": "float16", "task": verdict.gate, "case": name}
    known |= {"backend": "transformers", "device": "cpu"}
    return Result(**thaw(verdict) | known | fields)


def run_of(*results, **fields):
    planned = [result.case for result in results]
    return RunResults(list(results), **{"planned": planned, "complete": True, **fields})


def drifted(times, spell=str, name="request", logprob=-0.1, **fields):
    """Twelve requests at about `times` the floor."""

    def step(request, at):
        size, phase = times * FLOOR * (1 + request / 200), "decode" if at else "prefill"
        return Step(at, phase, at, at, {at: -0.1}, {at: logprob}, size, FLOOR, FLOOR)

    requests = [
        ComparedRequest([step(n, at) for at in range(36)], 1, name=f"{name} {n}") for n in range(12)
    ]
    return drifts.judge(requests, texts={token: spell(token) for token in range(36)}, **fields)


def texts(expected, actual, threshold=0.8):
    samples = [similarity.SimilaritySample("request 0", expected, actual)]
    return decide("similarity", similarity.judge(samples, threshold))


def scores(before, after, names=(), samples=None):
    findings = paired.judge(paired.Look(before, after, paired.Metric("score"), 0, 0.001, names))
    stats = PairedStats(
        names=names or [str(index) for index in range(len(after))],
        before=before,
        after=after,
        samples=samples or len(after),
        score=fmean(before),
        budget=0,
        looks=[PlannedLook(len(after), 0.001)],
        metric=MetricDefinition(name="score"),
        means={"score": fmean(after)},
    )
    return decide("paired", [*findings, note(**stats.to_data())])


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
