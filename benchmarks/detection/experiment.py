"""One model in one precision: every method on each fault and harmless change."""

import functools
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from pytest_trtllm.commands.fault_injection import ABSENT, FaultInjector, FaultTrial, embedded_spec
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
    """Runs our suites and the other methods on one model. Each case gives a row of results."""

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
        [self.articles] = planned([("cnn_dailymail", {"samples": rivals.ROUGE_SAMPLES})])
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
        cases = self.layouts if {"tp", "pp"} & set(fault.needs) else self.cases
        # The other suites would cost ten times as much on each miss.
        cases = [case for case in cases if case.suite in (fault.suite, "drift")]
        trials = list(self.planter.hunt(cases, fault))
        return self._row(
            trials, lambda case: embedded_spec(case, fault), lora="lora" in fault.needs
        )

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
        methods = {"ours": our_outcome, **self._by_text(case, engine(case), lora)}
        if self.options.rouge:
            score, cost = self._rouge(engine(case))
            alarm = self._healthy_rouge - score > rivals.ROUGE_DROP
            methods["ROUGE"] = {"alarm": alarm, "score": score, **cost}
        return {"methods": methods}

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

    @functools.cached_property
    def _healthy_rouge(self):
        """The healthy engine's ROUGE-1 score."""
        return self._rouge(embedded_spec(self.short, None))[0]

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
