"""One model in one precision: every method on each fault and harmless change."""

import functools
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from pytest_trtllm.commands.fault_injection import (
    ABSENT,
    FaultInjector,
    FaultTrial,
    embedded_spec,
    has_feature,
)
from pytest_trtllm.core.errors import ConfigError, EngineError, Unavailable, Unsupported
from pytest_trtllm.core.llm import as_requests
from pytest_trtllm.runner.checker import Checker

from ..setting import cases_of
from . import rivals

# At the sizes of suites/quick.yaml, and half the beam searches.
SUITES = (
    ("drift", {}),
    ("long", {"max_length": 256, "decode": 96}),
    ("ragged", {"max_length": 256}),
    ("reuse", {}),
    ("text", {}),
    ("sampler", {}),
)
CACHED_SUITES = (("pressure", {}), ("lora", {}), ("beams", {"widths": [2], "searches": 12}))
REUSE = {"kv_cache_config": {"enable_block_reuse": True}}
OWN_CHECKS = 10
# As many as a GPU would take, so that the ROUGE test is not slowed by our small default batch.
WIDE = {"max_batch_size": 128, "max_num_tokens": 128 * 1024}


class Backwards:
    """An LLM that is given each batch in reverse."""

    def __init__(self, llm):
        self.llm = llm

    def generate(self, prompts, sampling=None, output=None):
        """Submit the batch in reverse, and return the outputs in the order of the prompts."""
        return self.llm.generate(as_requests(prompts, sampling, output)[::-1])[::-1]

    def __getattr__(self, name):
        return getattr(self.llm, name)


class Turning(FaultInjector):
    """A fault planter whose engines get each batch backwards while `reverse` is set."""

    reverse = False

    def trial(self, case, engine):
        """Check a case on an engine, treating a layout that the model cannot have as absent."""
        try:
            return super().trial(case, engine)
        except ConfigError as error:
            if engine.world_size == 1:
                raise
            # Not every model's heads divide by two.
            return FaultTrial(case, ABSENT, str(error))

    def llm(self, case, engine):
        """Return the case's engine, wrapped to reverse its batches if `reverse` is set."""
        llm = super().llm(case, engine)
        return Backwards(llm) if self.reverse else llm


def changed(spec, change):
    """Return the spec with a harmless change applied."""
    return replace(spec, **{"options": {**spec.options, **change.options}, **change.fields})


class Experiment:
    """Runs our suites and the text methods on one model. Each case gives a row of results."""

    def __init__(self, session, options):
        self.session, self.options = session, options
        planned = functools.partial(cases_of, session, options, dtype=options.dtype)
        cases = [*planned(SUITES), *planned(CACHED_SUITES, options=REUSE)]
        self.cases = [case for case in cases if not case.task.name.endswith("-rouge")]
        self.short = self.cases[0]
        self.layouts = [*planned(SUITES[:1], tp=2), *planned(SUITES[:1], pp=2)]
        checks = len(self.cases) + len(self.layouts) + OWN_CHECKS
        if options.short:
            del self.cases[1:]
        self.planter = Turning(Checker(session, checks, "run it again"))
        self._healthy_texts = {}

    def healthy(self):
        """Return the row of a healthy engine.

        Every suite must pass here, or its alarms would mean nothing.
        """
        for case in self.cases:
            self.session.expect(case.spec, case.task)
        trials = [self.planter.trial(case, embedded_spec(case, None)) for case in self.cases]
        return self._row(trials, lambda case: embedded_spec(case, None))

    def fault(self, fault):
        """Return the row of a planted fault, checked by `drift` and by the fault's own suite."""
        trials = list(self.planter.hunt(self._cases_for(fault), fault))
        return self._row(
            trials, lambda case: embedded_spec(case, fault), lora="lora" in fault.needs
        )

    def _cases_for(self, fault):
        """Return the cases of the fault's own suite and of `drift`, in a layout that fits it."""
        cases = self.layouts if {"tp", "pp"} & set(fault.needs) else self.cases
        # The other suites would cost ten times as much on each miss.
        return [case for case in cases if case.suite in (fault.suite, "drift")]

    def harmless(self, change):
        """Return the row of a harmless change, or None if it does not apply here."""
        if change.fields.get("device") == self.options.device:
            return None
        if change.fields.get("backend") == "openai":
            return self._on_llama_cpp()
        self.planter.reverse = change.reverse
        try:
            return self._changed(lambda case: changed(embedded_spec(case, None), change))
        finally:
            self.planter.reverse = False
            # The number of threads outlasts an engine in its worker.
            self.session.release()

    def _changed(self, engine):
        """Return the row of `short` on the spec that `engine` gives for it."""
        return self._row([self.planter.trial(self.short, engine(self.short))], engine)

    def _on_llama_cpp(self):
        """Return the row of `short` on llama.cpp, or None if it cannot run this model."""
        if self.options.model != "SmolLM2-135M" or not shutil.which("llama-server"):
            return None
        from tests.support import llama_cpp

        with tempfile.TemporaryDirectory() as folder:
            gguf = Path(folder) / "model.gguf"
            source = self.session.resolver.model_dir(self.short.spec)
            llama_cpp.write_gguf(source, gguf, self.options.dtype)
            served = {"backend": "openai", "server": llama_cpp.server_command()}
            return self._changed(lambda case: replace(case.spec, checkpoint=str(gguf), **served))

    def _row(self, trials, engine, lora=False):
        """Return a row with the outcome of our trials, and of the other methods on that engine."""
        ran = [trial for trial in trials if trial.status != ABSENT]
        if not ran:
            return {"absent": trials[0].summary if trials else "no suite can have it"}
        our_outcome = {
            "alarm": any(trial.status == "regression" for trial in ran),
            "tokens": sum(trial.tokens for trial in ran),
            "seconds": round(sum(trial.seconds for trial in ran), 2),
            "trials": [
                [t.case.task.name, t.status, t.tokens, round(t.seconds, 2), t.summary, t.pattern]
                for t in ran
            ],
        }
        case = ran[-1].case if lora else ran[0].case
        return {"methods": {"ours": our_outcome, **self._by_text(case, engine(case), lora)}}

    def _by_text(self, case, engine, lora):
        """Return the text methods' outcomes on an engine. An error counts as an alarm."""
        base = case if lora else self.short
        llm = FaultInjector(self.planter.checker).llm(base, embedded_spec(base, None))
        requests = rivals.text_requests(self.planter.inputs(case, llm)[0] if lora else None)
        if base.name not in self._healthy_texts:
            self._healthy_texts[base.name] = llm.generate(requests)
        try:
            tested = self.planter.llm(case, roomy(engine))
            outputs, cost = rivals.timed(tested, requests)
        except (EngineError, Unavailable, Unsupported) as error:
            return {name: {"alarm": True, "error": str(error)} for name in rivals.TEXT_RULES}
        return rivals.by_text(self._healthy_texts[base.name], outputs, cost)


class RougeExperiment(Experiment):
    """Runs the ROUGE test alone, on the same engines as `Experiment`."""

    def __init__(self, session, options):
        super().__init__(session, options)
        suite = ("cnn_dailymail", {"samples": rivals.ROUGE_SAMPLES})
        [self.articles] = cases_of(session, options, [suite], dtype=options.dtype)

    def healthy(self):
        """Return the row of a healthy engine, whose score the others are compared with."""
        return self._rouge_row(*self._healthy_rouge)

    def fault(self, fault):
        """Return the row of a planted fault, in the engine that the fault's own suite runs."""
        cases = sorted(self._cases_for(fault), key=lambda case: case.suite != fault.suite)
        for case in cases:
            if all(has_feature(case.spec, need) for need in fault.needs):
                return self._tested(embedded_spec(case, fault))
        return {"absent": "no suite can have it"}

    def _changed(self, engine):
        """Return the row of the spec that `engine` gives for the `drift` suite's case."""
        return self._tested(engine(self.short))

    def _tested(self, engine):
        """Return the row of an engine's spec, or why this model or machine cannot have it."""
        try:
            return self._rouge_row(*self._rouge(engine))
        except (ConfigError, Unavailable, Unsupported) as error:
            return {"absent": str(error)}

    def _rouge_row(self, score, cost):
        """Return the row of an engine that has this score, at this cost."""
        alarm = self._healthy_rouge[0] - score > rivals.ROUGE_DROP
        return {"methods": {"ROUGE": {"alarm": alarm, "score": score, **cost}}}

    @functools.cached_property
    def _healthy_rouge(self):
        """The healthy engine's ROUGE-1 score and its cost."""
        return self._rouge(embedded_spec(self.short, None))

    def _rouge(self, engine):
        """Return the ROUGE-1 score and its cost for this spec, run with a wide batch."""
        wide = engine if engine.max_batch_size else replace(engine, **WIDE)
        llm = self.planter.llm(self.articles, roomy(wide, WIDE["max_num_tokens"]))
        task, _ = self.session.bind(llm.deployment, self.articles.task)
        return rivals.rouge_1(llm, task.items)


def roomy(engine, tokens=16384):
    """Return the spec with a KV cache of `tokens`, if its options configure the cache.

    The other methods run on a cache of the usual size, not on the small one of `pressure`.
    """
    if "kv_cache_config" not in engine.options:
        return engine
    cache = {**engine.options["kv_cache_config"], "max_tokens": tokens}
    return replace(engine, options={**engine.options, "kv_cache_config": cache})
