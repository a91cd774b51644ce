"""lm-evaluation-harness's side: loading its tasks, and an engine of ours as its model."""

import io
import json
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from lm_eval import evaluator, utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager

from ...core import validation as check
from ...core.errors import ConfigError, EngineError, TrtllmError
from ...core.generation import GenerationOutput, Request
from ...core.sampling import OutputConfig, SamplingConfig
from ...formats.text import read_json_object, read_text
from ...gates.distance import best, is_finite
from ..workloads.filler import Filler

Send = Callable[[Sequence[Request]], Iterable[GenerationOutput]]
# The harness's own defaults.
_SEED, _SHOTS_SEED = 0, 1234
_manager = cache(TaskManager)
# What ends the reasoning in the chat templates of Qwen and DeepSeek, Mistral, and Seed-OSS.
_THINK_END_TOKENS = ("</think>", "[/THINK]", "</seed:think>")
# Appended to a message that the model must continue, to find its end in the rendered chat.
_END_MARK = "END_OF_THE_UNFINISHED_ANSWER "
# The harness's `hf` leaves these to transformers, whose defaults differ from ours.
_BEAM_DEFAULTS = {"length_penalty": 1.0, "early_stopping": False}


class Evaluation:
    def __init__(self, name: str, settings: Any, length: int, tokenizer: Path) -> None:
        self.name, self.settings, self.length = name, settings, length
        config = tokenizer / "tokenizer_config.json"
        stated = read_json_object(config) if config.exists() else {}
        start = stated.get("bos_token") or stated.get("eos_token")
        self.start = start["content"] if isinstance(start, dict) else start
        self.think_end_token = settings.think_end_token
        if not self.think_end_token and settings.apply_chat_template:
            self.think_end_token = _think_end_token(tokenizer, stated)
        # The widest beam search that a run has asked for.
        self.beam_width = 1
        with self._in_harness():
            # Listing the harness's own tasks takes many seconds.
            manager = _manager(include_path=settings.include_path, include_defaults=False)
            if name not in manager.all_subtasks:
                manager = _manager(include_path=settings.include_path)
            if name not in manager.all_tasks:
                near = check.nearest(name, manager.all_tasks)
                hint = f"Did you mean {near!r}?" if near else "For your own, set include_path"
                raise ConfigError(f"lm-evaluation-harness has no task {name!r}. {hint}")
            # HumanEval and others try out their code runner as soon as they are loaded.
            if unsafe := _marked_unsafe(manager.task_index, name):
                raise _runs_code(name, unsafe)
            self.tasks = manager.load(name)["tasks"]
        for task in self.tasks.values():
            if getattr(task, "UNSAFE_CODE", False):
                raise _runs_code(name, task.task_name)
            if getattr(task, "MULTIMODAL", False):
                raise ConfigError(
                    f"{task.task_name} needs images or audio, and lm_eval here sends only text; "
                    f"remove {name} from tasks"
                )
            if settings.shots and task.get_config("num_fewshot") == 0:
                raise ConfigError(f"{task.task_name} takes no examples; leave out shots")
            shots = task.get_config("num_fewshot") if settings.shots is None else settings.shots
            task.set_config("num_fewshot", shots or 0)

    @contextmanager
    def _in_harness(self) -> Iterator[None]:
        """Some tasks shuffle their choices with the global generator."""
        state = random.getstate()
        random.seed(_SEED)
        try:
            # Its own bars would fill a failure's report.
            with redirect_stderr(io.StringIO()):
                yield
        except TrtllmError:
            raise
        except Exception as error:  # a task's own code and its data may raise anything
            raise ConfigError(
                f"lm-evaluation-harness failed on {self.name}: {error!r:.400}; check the task's "
                "file, and that its dataset can be had"
            ) from error
        finally:
            random.setstate(state)

    def run(self, engine: Any = None, send: Send | None = None) -> dict[str, dict[str, Any]]:
        """By name, the harness's samples. `values` has their metrics under every filter."""
        model = _Model(engine, send, self) if send else _NoModel(engine, send, self)
        with self._in_harness():
            for task in self.tasks.values():
                task.set_fewshot_seed(_SHOTS_SEED)
            logged = evaluator.evaluate(
                model,
                {"tasks": self.tasks},
                self.settings.samples,
                bootstrap_iters=0,
                apply_chat_template=self.settings.apply_chat_template,
                fewshot_as_multiturn=self.settings.apply_chat_template,
            )["samples"]
        samples: dict[str, dict[str, Any]] = {}
        for task in sorted(logged):
            for one in logged[task]:
                suffix = "" if one["filter"] == "none" else f",{one['filter']}"
                kept = samples.setdefault(f"{task}/{one['doc_id']}", {**one, "values": {}})
                kept["values"] |= {metric + suffix: one[metric] for metric in one["metrics"]}
        return samples


def _think_end_token(folder: Path, tokenizer_config: Mapping[str, Any]) -> str | None:
    """Return the text that ends the model's reasoning, if its chat template mentions one."""
    file = folder / "chat_template.jinja"
    template = read_text(file) if file.exists() else str(tokenizer_config.get("chat_template"))
    return next((token for token in _THINK_END_TOKENS if token in template), None)


def _marked_unsafe(index: Mapping[str, Any], name: str) -> str | None:
    """Return a task under this task, tag or group whose file says that it runs generated code."""
    pending, seen = [name], set[str]()
    while pending:
        if (member := pending.pop()) in seen or member not in index:
            continue
        seen.add(member)
        config = index[member].cfg
        if config is None:
            # A tag has no file, and lists its tasks here.
            pending += index[member].tags
        elif config.get("unsafe_code"):
            return member
        elif isinstance(config.get("task"), list):
            pending += [str(t.get("task") if isinstance(t, dict) else t) for t in config["task"]]
    return None


def _runs_code(name: str, unsafe: str) -> ConfigError:
    return ConfigError(
        f"{unsafe} is scored by running the code that the model writes, which pytest-trtllm "
        f"never does; remove {name} from tasks, and run it with lm_eval itself in a sandbox"
    )


class _Model(TemplateLM):
    """It tokenises, cuts and stops as the harness's `hf` does."""

    eot_token_id = prefix_token_id = 0
    tokenizer_name = ""

    def __init__(self, engine: Any, send: Any, evaluation: Evaluation) -> None:
        super().__init__()
        self.engine, self.send, self.evaluation = engine, send, evaluation
        self.length = evaluation.length
        if engine:
            self.added = len(Filler.of(engine).first)
            start = engine.encode(evaluation.start) if evaluation.start else engine.info.end_ids[:1]
            self.prefix_token_id = start[-1]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        ids = list(self.engine.encode(string)) if string else []
        written = ids[self.added :][:1] == [self.prefix_token_id]
        return ids[self.added :] if written or add_special_tokens is False else ids

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        """Render a chat. Without a generation prompt, the model continues the last message."""
        if not self.engine:
            return json.dumps(chat_history)
        if add_generation_prompt:
            return self._render(chat_history)
        *earlier, last = chat_history
        text = self._render([*earlier, {**last, "content": last["content"] + _END_MARK}])
        unfinished, mark, rest = text.rpartition(_END_MARK.strip())
        if not mark:
            raise ConfigError(
                f"{self.evaluation.name} begins the model's answer, and the chat template drops "
                "that message; leave out apply_chat_template"
            )
        # A template that trims the mark's space would have trimmed the message's own.
        return unfinished if rest.startswith(" ") else unfinished.rstrip()

    def _render(self, messages: Any) -> str:
        return self.engine.decode(self.engine.encode(messages), special=True)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        name = self.evaluation.name
        if (longest := max((len(more) for *_, more in requests), default=0)) > self.length:
            raise ConfigError(f"{name} has {longest} tokens to score; raise max_length")
        settings = SamplingConfig(max_new_tokens=1), OutputConfig(prompt_logprobs=1)
        sent = [Request([*one, *more][-self.length - 1 :], *settings) for _, one, more in requests]
        found = []
        for (*_, more), output in zip(requests, self.send(sent), strict=True):
            steps = list(zip(more[::-1], output.prompt_logprobs[::-1], strict=False))
            # The harness would take NaN for the likeliest choice.
            if not all(is_finite(step, best(step)) for _, step in steps):
                raise EngineError(f"logprobs in {name} are NaN or infinite; drift can show where")
            greedy = all(step[token] >= max(step.values()) for token, step in steps)
            found.append((sum(step[token] for token, step in steps), greedy))
        return found

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        how = self.prefix_token_id, self.length, 1
        texts = [
            [*utils.get_rolling_token_windows(self.tok_encode(r.args[0]), *how)] for r in requests
        ]
        windows = [(None, *utils.make_disjoint_window(one)) for text in texts for one in text]
        scores = iter(self._loglikelihood_tokens(windows))
        return [sum(score for score, _ in islice(scores, len(text))) for text in texts]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        sent, stop_words = [], []
        for at, (prompt, given) in enumerate(one.args for one in requests):
            # Under one seed, the repeats of a sample would all be the same.
            sampling = self.sampling(given, _SEED + at)
            stop_words.append(list(sampling.stop_words))
            if self.evaluation.think_end_token:
                # Stop words such as a blank line end the answer, and must not end the reasoning.
                sampling = replace(sampling, stop_words=())
            room = self.length - sampling.max_new_tokens
            sent.append(Request(self.tok_encode(prompt)[-room:], sampling))
        return [
            postprocess_generated_text(self._text(output), stop, self.evaluation.think_end_token)
            for stop, output in zip(stop_words, self.send(sent), strict=True)
        ]

    def _text(self, output: GenerationOutput) -> str:
        """Return the output's text, from the end of the reasoning on if that is a special token.

        Engines leave special tokens out of their text, where the harness would look in vain.
        """
        token, ids = self.evaluation.think_end_token, output.token_ids
        if token and token not in output.text and len(self._think_end_ids) == 1:
            ends = [position for position, each in enumerate(ids) if each in self._think_end_ids]
            if ends:
                return self.engine.decode(ids[ends[-1] + 1 :])
        return output.text

    @cached_property
    def _think_end_ids(self) -> list[int]:
        return self.tok_encode(self.evaluation.think_end_token, add_special_tokens=False)

    def sampling(self, given: dict[str, Any], seed: int = _SEED) -> SamplingConfig:
        rest = dict(normalize_gen_kwargs(given))
        usual, until = rest.pop("max_gen_toks"), list(filter(None, rest.pop("until")))
        if (most := self.evaluation.settings.max_new_tokens or usual) >= self.length:
            raise ConfigError(f"{most} new tokens leave no room for a prompt; lower max_new_tokens")
        if rest.pop("do_sample"):
            rest = {"temperature": 1.0, "seed": seed, **rest}
        else:
            rest = {key: rest[key] for key in rest.keys() - {"temperature", "top_p", "top_k"}}
        if (width := rest.pop("num_beams", 1)) != 1:
            rest = {**_BEAM_DEFAULTS, **rest, "beam_width": width}
        check.known_keys(rest, SamplingConfig.__dataclass_fields__, "key of generation_kwargs")
        sampling = SamplingConfig(max_new_tokens=most, stop_words=until, **rest)
        self.evaluation.beam_width = max(self.evaluation.beam_width, sampling.beam_width)
        return sampling


class _NoModel(_Model):
    """Its answers are never scored. They only let the harness show its requests."""

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return [(-1.0, False)] * len(requests)

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        return [-1.0] * len(requests)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        return [str(self.sampling(one.args[1]).max_new_tokens) for one in requests]
