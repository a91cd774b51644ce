"""Driving lm-evaluation-harness: loading its tasks, and giving it one of our engines as a model."""

import io
import json
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm_eval import evaluator, utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager

from ...core import validation as check
from ...core.errors import ConfigError, EngineError, TrtllmError
from ...core.generation import GenerationOutput, Request
from ...core.sampling import OutputConfig, SamplingConfig
from ...formats.text import read_json_object, read_text
from ...gates.distance import is_finite, likeliest_token
from ..filler import Filler

if TYPE_CHECKING:
    from .harness import HarnessSettings

# Sends requests to the engine, and gives their outputs in the same order.
Send = Callable[[Sequence[Request]], Iterable[GenerationOutput]]
# The harness's own defaults.
_SEED, _FEW_SHOT_SEED = 0, 1234
_task_manager = cache(TaskManager)
# What ends the reasoning in the chat templates of Qwen and DeepSeek, Mistral, and Seed-OSS.
_THINK_END_TOKENS = ("</think>", "[/THINK]", "</seed:think>")
# Appended to a message that the model must continue, to find its end in the rendered chat.
_END_MARK = "END_OF_THE_UNFINISHED_ANSWER "
# The harness's `hf` backend leaves these to transformers, whose defaults differ from ours.
_BEAM_DEFAULTS = {"length_penalty": 1.0, "early_stopping": False}


@dataclass(frozen=True)
class HarnessSample:
    """What the harness logged about one document of a task.

    Attributes:
        arguments: The arguments of each of its requests. Multiple choice has one for each choice.
        document_hash: The harness's digest of the document.
        responses: The model's responses to each request, before any filter.
        values: What it contributes to each metric. The name is "METRIC,FILTER" under a filter.
    """

    arguments: Sequence[Any]
    document_hash: str
    responses: Sequence[Any]
    values: Mapping[str, Any]


class Evaluation:
    """A task, tag or group of the harness, loaded and ready to run on any engine.

    Attributes:
        tasks: The harness's task objects, by name.
        max_length: The most tokens that the model sees at once.
        start_token: The text of the tokenizer's BOS token, else of its EOS token, else None.
        think_end_token: The text that ends the model's reasoning, or None if it does not reason.
        beam_width: The widest beam search that any run so far has asked for.
    """

    def __init__(
        self, name: str, settings: "HarnessSettings", max_length: int, tokenizer_dir: Path
    ) -> None:
        self.name, self.settings, self.max_length = name, settings, max_length
        config_path = tokenizer_dir / "tokenizer_config.json"
        config = read_json_object(config_path) if config_path.exists() else {}
        start = config.get("bos_token") or config.get("eos_token")
        self.start_token = start["content"] if isinstance(start, dict) else start
        self.think_end_token = settings.think_end_token
        if not self.think_end_token and settings.apply_chat_template:
            self.think_end_token = _think_end_token(tokenizer_dir, config)
        self.beam_width = 1
        with self._calling_harness():
            self.tasks = self._load_tasks()
        for task in self.tasks.values():
            self._configure(task)

    def _load_tasks(self) -> Mapping[str, Any]:
        """Return the harness's task objects under this evaluation's name, by their own names.

        Raise ConfigError if the name is unknown, or a task's file says that it runs generated code.
        """
        # Listing the harness's own tasks takes many seconds, so the user's are tried first.
        manager = _task_manager(include_path=self.settings.include_path, include_defaults=False)
        if self.name not in manager.all_subtasks:
            manager = _task_manager(include_path=self.settings.include_path)
        if self.name not in manager.all_tasks:
            similar = check.nearest(self.name, manager.all_tasks)
            hint = f"Did you mean {similar!r}?" if similar else "For your own, set include_path"
            raise ConfigError(f"lm-evaluation-harness has no task {self.name!r}. {hint}")
        # HumanEval and others try out their code runner as soon as they are loaded.
        if unsafe := _find_unsafe_task(manager.task_index, self.name):
            raise _unsafe_task_error(self.name, unsafe)
        return manager.load(self.name)["tasks"]

    def _configure(self, task: Any) -> None:
        """Set a loaded task's number of few-shot examples, or raise ConfigError if it cannot run.

        It cannot if it runs generated code, needs images or audio, or allows none of the `shots`.
        """
        if getattr(task, "UNSAFE_CODE", False):
            raise _unsafe_task_error(self.name, task.task_name)
        if getattr(task, "MULTIMODAL", False):
            raise ConfigError(
                f"{task.task_name} needs images or audio, and lm_eval here sends only text; "
                f"remove {self.name} from tasks"
            )
        shots = self.settings.shots
        if shots and task.get_config("num_fewshot") == 0:
            raise ConfigError(f"{task.task_name} takes no examples; leave out shots")
        if shots is None:
            shots = task.get_config("num_fewshot")
        task.set_config("num_fewshot", shots or 0)

    @contextmanager
    def _calling_harness(self) -> Iterator[None]:
        """Run a block of harness calls repeatably and quietly, with its errors as ConfigErrors.

        The global random generator is seeded, as some tasks shuffle their choices with it, and is
        restored afterwards. Standard error is discarded, or progress bars would fill each report.
        """
        state = random.getstate()
        random.seed(_SEED)
        try:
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

    def run(self, engine: Any = None, send: Send | None = None) -> dict[str, HarnessSample]:
        """Have the harness evaluate the tasks, and return each sample under "TASK/DOCUMENT_ID".

        `engine` tokenises, and `send` generates. Without them this is a dry run on made-up answers,
        which shows the prompts and the metrics' names.
        """
        model = _EngineModel(engine, send, self) if send else _DryRunModel(engine, send, self)
        with self._calling_harness():
            for task in self.tasks.values():
                task.set_fewshot_seed(_FEW_SHOT_SEED)
            logs = evaluator.evaluate(
                model,
                {"tasks": self.tasks},
                self.settings.samples,
                bootstrap_iters=0,
                apply_chat_template=self.settings.apply_chat_template,
                fewshot_as_multiturn=self.settings.apply_chat_template,
            )["samples"]
        samples: dict[str, HarnessSample] = {}
        for task_name in sorted(logs):
            # The harness logs a document once for each filter.
            for entry in logs[task_name]:
                name = f"{task_name}/{entry['doc_id']}"
                suffix = "" if entry["filter"] == "none" else f",{entry['filter']}"
                values = {metric + suffix: entry[metric] for metric in entry["metrics"]}
                if name in samples:
                    samples[name] = replace(
                        samples[name], values={**samples[name].values, **values}
                    )
                else:
                    samples[name] = HarnessSample(
                        entry["arguments"], entry["doc_hash"], entry["resps"], values
                    )
        return samples


def _think_end_token(folder: Path, tokenizer_config: Mapping[str, Any]) -> str | None:
    """Return the text that ends the model's reasoning, or None if its chat template has none."""
    file = folder / "chat_template.jinja"
    template = read_text(file) if file.exists() else str(tokenizer_config.get("chat_template"))
    return next((token for token in _THINK_END_TOKENS if token in template), None)


def _find_unsafe_task(index: Mapping[str, Any], name: str) -> str | None:
    """Return a task under this task, tag or group whose file says that it runs generated code.

    `index` is the harness's index of task files. Return None if there is no such task.
    """
    pending, seen = [name], set[str]()
    while pending:
        member = pending.pop()
        if member in seen or member not in index:
            continue
        seen.add(member)
        config = index[member].cfg
        if config is None:
            # A tag has no file, and lists its tasks here.
            pending += index[member].tags
        elif config.get("unsafe_code"):
            return member
        elif isinstance(config.get("task"), list):
            for child in config["task"]:
                pending.append(str(child.get("task") if isinstance(child, dict) else child))
    return None


def _unsafe_task_error(name: str, unsafe: str) -> ConfigError:
    """Return the error that refuses `name`, because its task `unsafe` runs generated code."""
    return ConfigError(
        f"{unsafe} is scored by running the code that the model writes, which pytest-trtllm "
        f"never does; remove {name} from tasks, and run it with lm_eval itself in a sandbox"
    )


class _EngineModel(TemplateLM):
    """One of our engines in the form of a harness model.

    It tokenises, truncates and stops as the harness's `hf` backend does, and so scores the same.
    """

    eot_token_id = prefix_token_id = 0
    tokenizer_name = ""

    def __init__(self, engine: Any, send: Any, evaluation: Evaluation) -> None:
        super().__init__()
        self.engine, self.send, self.evaluation = engine, send, evaluation
        self.window = evaluation.max_length
        if engine:
            # How many special tokens the tokenizer puts before every text.
            self.leading_specials = len(Filler.of(engine).first)
            if evaluation.start_token:
                self.prefix_token_id = engine.encode(evaluation.start_token)[-1]
            else:
                self.prefix_token_id = engine.info.end_ids[0]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        """Return a text's token ids, which start with the tokenizer's special tokens by default.

        Those are left out if `add_special_tokens` is False, or the text has its own start token.
        """
        ids = list(self.engine.encode(string)) if string else []
        text_ids = ids[self.leading_specials :]
        has_start_token = bool(text_ids) and text_ids[0] == self.prefix_token_id
        return text_ids if has_start_token or add_special_tokens is False else ids

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        """Return a chat rendered as a prompt's text, or as JSON in a dry run.

        Without a generation prompt, the text ends inside the last message, for the model to go on.
        """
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
        """Return messages as the engine's chat template renders them, with special tokens."""
        return self.engine.decode(self.engine.encode(messages), special=True)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        """Return each continuation's total logprob, and whether greedy decoding would produce it.

        A request is (its texts, the context's token ids, the continuation's token ids). A context
        that is too long loses its start. A continuation that is too long is a ConfigError.
        """
        name = self.evaluation.name
        continuations = [continuation for _texts, _context, continuation in requests]
        longest = max(map(len, continuations), default=0)
        if longest > self.window:
            raise ConfigError(f"{name} has {longest} tokens to score; raise max_length")
        sampling, output_config = SamplingConfig(max_new_tokens=1), OutputConfig(prompt_logprobs=1)
        engine_requests = [
            Request([*context, *continuation][-(self.window + 1) :], sampling, output_config)
            for _texts, context, continuation in requests
        ]
        results = []
        for continuation, output in zip(continuations, self.send(engine_requests), strict=True):
            # The continuation is the prompt's end, so the two are paired from the back.
            steps = list(zip(continuation[::-1], output.prompt_logprobs[::-1], strict=False))
            # The harness would take NaN for the likeliest choice.
            if not all(
                is_finite(logprobs, likeliest_token(logprobs)) for _token, logprobs in steps
            ):
                raise EngineError(f"logprobs in {name} are NaN or infinite; drift can show where")
            is_greedy = all(logprobs[token] >= max(logprobs.values()) for token, logprobs in steps)
            results.append((sum(logprobs[token] for token, logprobs in steps), is_greedy))
        return results

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """Return the total logprob of each request's whole text, scored one window at a time."""
        windows_by_text = []
        for request in requests:
            ids = self.tok_encode(request.args[0])
            windows = utils.get_rolling_token_windows(ids, self.prefix_token_id, self.window, 1)
            windows_by_text.append([(None, *utils.make_disjoint_window(pair)) for pair in windows])
        all_windows = [window for text_windows in windows_by_text for window in text_windows]
        logprobs = (logprob for logprob, _ in self._loglikelihood_tokens(all_windows))
        return [sum(islice(logprobs, len(text_windows))) for text_windows in windows_by_text]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        """Return each request's generated answer: after any reasoning, and up to a stop word.

        A prompt that leaves no room for the answer loses its start.
        """
        think_end_token = self.evaluation.think_end_token
        engine_requests, stop_words = [], []
        for index, request in enumerate(requests):
            prompt, generation_kwargs = request.args
            # Under one seed, the repeats of a sample would all be the same.
            sampling = self.sampling(generation_kwargs, _SEED + index)
            stop_words.append(list(sampling.stop_words))
            if think_end_token:
                # Stop words such as a blank line end the answer, and must not end the reasoning.
                sampling = replace(sampling, stop_words=())
            room = self.window - sampling.max_new_tokens
            engine_requests.append(Request(self.tok_encode(prompt)[-room:], sampling))
        return [
            postprocess_generated_text(self._text(output), stop, think_end_token)
            for stop, output in zip(stop_words, self.send(engine_requests), strict=True)
        ]

    def _text(self, output: GenerationOutput) -> str:
        """Return an output's text, or only what follows its reasoning if a special token ends that.

        Engines leave special tokens out of their text, so the harness could not find that end.
        """
        token, ids = self.evaluation.think_end_token, output.token_ids
        if token and token not in output.text and len(self._think_end_ids) == 1:
            ends = [
                position for position in range(len(ids)) if ids[position] in self._think_end_ids
            ]
            if ends:
                return self.engine.decode(ids[ends[-1] + 1 :])
        return output.text

    @cached_property
    def _think_end_ids(self) -> list[int]:
        """Return the token ids of the text that ends the model's reasoning."""
        return self.tok_encode(self.evaluation.think_end_token or "", add_special_tokens=False)

    def sampling(self, generation_kwargs: dict[str, Any], seed: int = _SEED) -> SamplingConfig:
        """Convert a task's `generation_kwargs` to a SamplingConfig, or raise ConfigError.

        `seed` is used if the task samples. The beam width is also noted on the evaluation.
        """
        options = dict(normalize_gen_kwargs(generation_kwargs))
        task_max_tokens = options.pop("max_gen_toks")
        stop_words = [word for word in options.pop("until") if word]
        max_tokens = self.evaluation.settings.max_new_tokens or task_max_tokens
        if max_tokens >= self.window:
            raise ConfigError(
                f"{max_tokens} new tokens leave no room for a prompt; lower max_new_tokens"
            )
        if options.pop("do_sample"):
            options = {"temperature": 1.0, "seed": seed, **options}
        else:
            for key in ("temperature", "top_p", "top_k"):
                options.pop(key, None)
        width = options.pop("num_beams", 1)
        if width != 1:
            options = {**_BEAM_DEFAULTS, **options, "beam_width": width}
        check.known_keys(options, SamplingConfig.__dataclass_fields__, "key of generation_kwargs")
        sampling = SamplingConfig(max_new_tokens=max_tokens, stop_words=stop_words, **options)
        self.evaluation.beam_width = max(self.evaluation.beam_width, sampling.beam_width)
        return sampling


class _DryRunModel(_EngineModel):
    """A harness model with no engine, whose made-up answers let the harness show its requests."""

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        """Return a placeholder logprob and greedy flag for each request, and run nothing."""
        return [(-1.0, False)] * len(requests)

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """Return a placeholder logprob for each request's text, and run nothing."""
        return [-1.0] * len(requests)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        """Validate each request's generation settings, and return a placeholder text for it."""
        return [str(self.sampling(request.args[1]).max_new_tokens) for request in requests]
