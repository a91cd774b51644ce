"""The methods that judge one release on one bug's model: our suites, the top-5 rule and ROUGE."""

from functools import cache

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.statistics.drift import DriftDiagnosis
from pytest_trtllm.core.verdict import REGRESSION
from pytest_trtllm.formats.config import ConfigRow
from pytest_trtllm.runner.cases import Planner
from pytest_trtllm.runner.checker import Checker
from pytest_trtllm.runner.tokenization import RULE as TOKENIZATION
from pytest_trtllm.tasks.drift.oracle_paths import with_supported_ignore_eos

from ..detection import rivals
from .models import model_folder

# Wider than the usual batch, which saves time and still fits a small GPU.
_ROUGE_BATCH = {"max_batch_size": 48, "max_num_tokens": 48 * 1024}


class Judge:
    """Runs the methods in one session. Each takes a bug and the fields of the engine's row.

    Each returns the entries of a result row, of which `alarm` says whether the engine failed. The
    oracle runs on this environment's transformers, and so does the sound engine with which the
    other methods compare.
    """

    def __init__(self, session, work, device):
        self.session, self.work, self.device = session, work, device
        self._sound_outputs = cache(self._generate_sound_outputs)
        self._sound_scores = {}

    def folder(self, bug):
        """Return the folder of the bug's model."""
        return model_folder(bug, self.session.models, self.work)

    def default_suites(self, bug, fields):
        """Check the engine with a row that names no suites."""
        return self._checked(self._cases(bug, fields))

    def otherwise(self, bug, fields):
        """Check the engine in the way that shows the bug where the default suites do not."""
        way = bug.otherwise
        suites = [(way.get("suite", "drift"), way.get("settings", {}))]
        return self._checked(
            self._cases(bug, fields | {"dtype": way.get("dtype", bug.dtype)}, suites)
        )

    def top_five(self, bug, fields):
        """Apply vLLM's rule to the engine's and the sound engine's outputs for `short`."""
        sound_outputs = self._sound_outputs(self._cases(bug, {})[0].spec)
        llm = self._llm(self._cases(bug, fields)[0])
        # The rule stops where the sound output ends. Until then every row stays in the batch, as
        # in transformers' own `generate`, since GLM-5 in 5.5.4 crashes if one leaves.
        requests = with_supported_ignore_eos(llm.info, rivals.text_requests())
        try:
            outputs = llm.generate(requests)
        except ConfigError as error:
            # A broken tokenizer can leave nothing of a prompt. That would fail vLLM's test too.
            return {"alarm": True, "error": str(error), **self._origin(llm)}
        failures = sum(not passes for passes in map(rivals.top_five, sound_outputs, outputs))
        return {"alarm": failures > 0, "requests failed": failures, **self._origin(llm)}

    def sound_rouge(self, bug):
        """Return the sound engine's ROUGE-1, which is measured once for each bug."""
        if bug.name not in self._sound_scores:
            self._sound_scores[bug.name], _ = self._rouge_1(bug, {})
            self.session.release()
        return self._sound_scores[bug.name]

    def rouge(self, bug, fields):
        """Apply TensorRT-LLM's test, which fails if ROUGE-1 falls well below the sound engine's."""
        sound_score = self.sound_rouge(bug)
        score, origin = self._rouge_1(bug, fields)
        alarm = sound_score - score > rivals.ROUGE_DROP
        return {"alarm": alarm, "sound": sound_score, "score": score, **origin}

    def _cases(self, bug, fields, suites=ConfigRow.suites):
        """Return the tests of a row for the bug's model, with these further fields and suites."""
        usual = {"model": str(self.folder(bug)), "dtype": bug.dtype, "device": self.device}
        row = ConfigRow(bug.name, self.work, usual | fields, suites, backend="transformers")
        return Planner(self.session.models).suite_cases([row])

    def _llm(self, case):
        """Return a test's engine, after unloading any other."""
        self.session.release(case.spec)
        self.session.expect(case.spec, case.task)
        return self.session.llm(case.spec)

    def _checked(self, cases):
        """Run the tests of one row as a run of their own does, and return the gravest outcome."""
        checks = len(cases) + self.session.settings.own_checks
        checker = Checker(self.session, checks, "run it again")
        for case in cases:
            llm = self._llm(case)
            origin = self._origin(llm)
            verdict, result = checker.check(llm, case.task, case.changes)
            if verdict.status == REGRESSION:
                break
        rules = [finding["rule"] for finding in verdict.data["findings"]]
        named = DriftDiagnosis.from_data(verdict.data).fault
        return {
            "alarm": verdict.status == REGRESSION,
            # Whichever release comes first also records the reference.
            "status": "passed" if verdict.status == "recorded" else verdict.status,
            "task": result.task,
            "rules": rules,
            "named": TOKENIZATION if TOKENIZATION in rules else named,
            "summary": verdict.summary,
            "details": list(verdict.details[:3]),
            **origin,
        }

    def _generate_sound_outputs(self, spec):
        """Return the sound engine's outputs for the prompts of `short`."""
        self.session.release()
        return self.session.llm(spec).generate(rivals.text_requests())

    def _rouge_1(self, bug, fields):
        """Return an engine's ROUGE-1 on CNN/DailyMail, and its device and versions."""
        batch = {} if "backend" in fields else _ROUGE_BATCH
        suites = [("cnn_dailymail", {"samples": rivals.ROUGE_SAMPLES})]
        [case] = self._cases(bug, fields | batch, suites)
        llm = self._llm(case)
        task, _ = self.session.bind(llm.deployment, case.task)
        return rivals.rouge_1(llm, task.items)[0], self._origin(llm)

    def _origin(self, llm):
        """Return the device and the versions that an engine itself reports."""
        return {"device": llm.info.device, "engine": dict(llm.info.versions)}
