"""Finding the request in a row that another tool wrote: a gateway's log, a batch file, a dataset.

These rows hold other people's text, so an error here names keys and never quotes a value.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ..core.conversation import is_message
from ..core.errors import ConfigError
from . import api_bodies
from .delimited import column_name
from .text import parse_json

Row = dict[str, Any]

# OpenAI's batch files use the first, Anthropic's the last, and gateways' logs the others.
_ENVELOPES = ("body", "request", "request_body", "payload", "params")
_ROUTE_KEYS = ("url", "path", "endpoint", "route", "uri", "request_path", "request_uri")
_ROUTE = re.compile(r"(?:[A-Z]+ )?(?:https?://[^/\s]+)?(?P<path>/[^\s?#]*)")
_GENERATION_APIS = ("completions", "completion", "generate", "responses", "messages")
# These too may be given a `prompt` or `messages`.
_OTHER_APIS = (
    *("embeddings", "embedding", "embed", "rerank", "score", "classify", "pooling", "moderations"),
    *("tokenize", "count_tokens", "generations", "edits", "transcriptions", "translations"),
)
_LITELLM_ROUTES = {
    "completion": "completions",
    "text_completion": "completions",
    "responses": "responses",
    "anthropic_messages": "messages",
}
_LITELLM_REDACTED = "redacted-by-litellm"
_REQUEST_KEYS = {"input_ids", "prompt_token_ids", "logits", "prompt", "prompts", "messages"}
# These name a prompt in a dataset, but in a log they may as well be the log line's own message.
_TEXT_KEYS = {"text", "question", "instruction", "input"}
# Beside a logged request these describe the log line, though the reader would take them otherwise.
_LOG_LINE_KEYS = _REQUEST_KEYS | _TEXT_KEYS | {"system", "system_prompt", "context"}
_LENGTH_KEYS = {"max_new_tokens", "max_tokens", "max_completion_tokens", "max_output_tokens"}
# Nobody writes these beside a prompt that is meant as a test.
_SIGNS_OF_A_LOG = {
    *("model", "time", "timestamp", "ts", "created", "created_at", "request_id", "trace_id"),
    *("user_id", "session_id", "response", "completion", "chosen"),
}
_SPEAKERS = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model"), "assistant"
)


class NoGeneration(ConfigError):
    """The row is a request for something else than text, such as embeddings. The text says what."""


def normalised(record: Mapping[str, Any]) -> Row:
    """Return the record without its empty values, and with its keys in lower case."""
    row: Row = {}
    for key, value in record.items():
        if value in (None, [], {}) or (isinstance(value, str) and not value.strip()):
            continue
        if (name := column_name(key)) in row:
            raise ConfigError(f"the key {name!r} appears twice; keep one")
        row[name] = value
    return row


def request_in(row: Row) -> Row | None:
    """Return the request in a row of a log or of another tool's dataset, in the reader's keys.

    Return None for a row that a user wrote as a prompt.
    """
    if "call_type" in row and "messages" in row:
        return _litellm_request(row)
    if (unwrapped := _unwrapped(row, None)) is not None:
        return unwrapped
    if (request := _dataset_request(row)) is not None:
        return request
    route = _route_without_envelope(row)
    if route or api_bodies.is_responses(row) or api_bodies.is_messages(row):
        return _api_request(row, route)
    if row.keys() & _SIGNS_OF_A_LOG or _ends_with_an_answer(row):
        return _api_request(row, None)
    return None


def has_envelope(row: Row) -> bool:
    """Return whether the row is a log line that holds a request under a key of its own."""
    return any(_holds_a_request(body) for _, body in _envelopes(row))


def is_log_message(row: Row) -> bool:
    """Return whether, in a log of enveloped requests, this line has only a message of the log's."""
    has_message = bool(row.keys() & {"text", "message", "msg", "event"})
    return has_message and not row.keys() & _REQUEST_KEYS and not has_envelope(row)


def _envelopes(row: Row) -> list[tuple[str, Row]]:
    """Return each key of the row that may hold a request, with its parsed value."""
    envelopes = []
    for key in _ENVELOPES:
        try:
            value = _parsed(row.get(key), "{")
        except ConfigError:
            if row.keys() & _REQUEST_KEYS:
                continue  # Beside a prompt, this may be any text.
            raise
        if isinstance(value, dict):
            body = normalised(value)
            # Beside a prompt, or under `params`, a `text` or an `input` is a template's variable.
            if body.keys() & _REQUEST_KEYS or not (row.keys() & _REQUEST_KEYS or key == "params"):
                envelopes.append((key, body))
    return envelopes


def _holds_a_request(body: Row) -> bool:
    return bool(body.keys() & (_REQUEST_KEYS | _TEXT_KEYS)) or has_envelope(body)


def _unwrapped(row: Row, outer_route: str | None) -> Row | None:
    """Return the request under one of the row's envelope keys, with the row's other keys."""
    for key, body in sorted(_envelopes(row), key=lambda pair: not _holds_a_request(pair[1])):
        route = _route(body) or _route(row) or outer_route
        if not _holds_a_request(body):
            if route:
                raise NoGeneration(f"{route:.60} without a prompt")
            continue
        request = _unwrapped(body, route) or _api_request(body, route)
        beside = {name: row[name] for name in row if name not in (key, "method", *_ROUTE_KEYS)}
        displaced = set(_LOG_LINE_KEYS)
        if request.keys() & _LENGTH_KEYS:
            displaced.add("output_tokens")  # It counts what was generated.
        for name in sorted(displaced & beside.keys()):
            beside[f"{name}_of_the_log_line"] = beside.pop(name)
        return beside | request
    return None


def _route_without_envelope(row: Row) -> str | None:
    """Return a row's route, unless its `url` or `path` may be where a dataset's text came from."""
    route = _route(row)
    if not route or "method" in row or "/v1/" in route:
        return route
    is_api = route.rpartition("/")[2] in (*_GENERATION_APIS, *_OTHER_APIS)
    return route if is_api and "model" in row else None


def _route(row: Row) -> str | None:
    """Return the path of the API that the row names, if it does."""
    for key in _ROUTE_KEYS:
        if isinstance(row.get(key), str) and (match := _ROUTE.match(row[key])):
            return match["path"].rstrip("/") or "/"
    return None


def _api_of(route: str, body: Row) -> str:
    """Return the last part of the route, if the body asks it for a chat or a completion."""
    api, has_prompt = route.rpartition("/")[2], bool(body.keys() & _REQUEST_KEYS)
    # A gateway may have routes of its own, and then the body decides.
    if api in _OTHER_APIS or not (has_prompt or api in _GENERATION_APIS):
        raise NoGeneration(f"{route:.60}")
    if not has_prompt and "text" in body and "input" not in body and api != "generate":
        # Only SGLang's /generate takes its prompt as `text`. Elsewhere that is the log's message.
        raise NoGeneration(f"{route:.60} without a prompt")
    return api


def _api_request(body: Row, route: str | None) -> Row:
    """Return a request body of any supported API as a completion or a chat completion."""
    body = dict(body)
    api = _api_of(route, body) if route else None
    if route:
        for key in ("method", *_ROUTE_KEYS):
            body.pop(key, None)
    # OpenAI's client sends these keys as part of the body.
    if isinstance(body.get("extra_body"), dict):
        body |= normalised(body.pop("extra_body"))
    if api == "responses" or (not api and api_bodies.is_responses(body)):
        return body if "messages" in body else api_bodies.from_responses(body)
    if api == "messages" or (not api and api_bodies.is_messages(body)):
        return api_bodies.from_messages(body)
    if not api and "model" in body and "input" in body and not body.keys() & _REQUEST_KEYS:
        _refuse_embeddings(body)
    if isinstance(body.get("prompt"), list) and len(body["prompt"]) == 1:
        # The completions API also takes a batch of prompts.
        [prompt] = body["prompt"]
        body["prompt"] = prompt if isinstance(prompt, str | list) else [prompt]
    return body


def _refuse_embeddings(body: Row) -> None:
    """Raise if a body with a model and an `input`, and no route, is or may be for embeddings."""
    if body.keys() & {"encoding_format", "dimensions"} or isinstance(body["input"], list):
        raise NoGeneration("embeddings")
    if body.keys() <= {"model", "input", "user"}:
        raise ConfigError(
            "a request with only a model and an input may be for the Responses API or for "
            'embeddings; add "url": "/v1/responses" or "url": "/v1/embeddings" to the row'
        )


def _litellm_request(row: Row) -> Row:
    """Return the request in LiteLLM's standard logging payload.

    Its `messages` are the prompt of any kind of call, and `model_parameters` the rest of the body.
    """
    call_type = str(row["call_type"]).strip().lower()
    # The name of an asynchronous call begins with an "a".
    route = _LITELLM_ROUTES.get(call_type) or _LITELLM_ROUTES.get(call_type.removeprefix("a"))
    if route is None:
        raise NoGeneration(f"{call_type:.60}")
    prompt, parameters = row["messages"], _parsed(row.get("model_parameters"), "{")
    is_chat = isinstance(prompt, list) and all(map(is_message, prompt))
    if prompt == _LITELLM_REDACTED or (is_chat and prompt[-1].get("content") == _LITELLM_REDACTED):
        raise ConfigError(
            "LiteLLM has redacted the prompt; give a log written without turn_off_message_logging"
        )
    key = "messages" if is_chat else "prompt"
    if route == "responses":
        key = "input"
    body = normalised(parameters) if isinstance(parameters, dict) else {}
    return _api_request(body | {key: prompt}, route)


def _ends_with_an_answer(row: Row) -> bool:
    """Return whether this is a fine-tuning row, in the style of OpenAI or of Alpaca."""
    if "instruction" in row and "output" in row:
        return True
    messages = row.get("messages")
    last = messages[-1] if isinstance(messages, list) else None
    return isinstance(last, dict) and last.get("role") == "assistant"


def _dataset_request(row: Row) -> Row | None:
    """Return the request in a row of Alpaca, ShareGPT, MT-Bench or lm-eval's sample log."""
    prompt_keys = row.keys() & (_REQUEST_KEYS | _TEXT_KEYS)
    if prompt_keys == {"instruction", "input"}:
        instruction, text = row["instruction"], row["input"]
        if isinstance(instruction, str) and isinstance(text, str) and instruction != text:
            return _without(row, "input") | {"instruction": f"{instruction}\n\n{text}"}
    if prompt_keys:
        return None
    for key in ("conversations", "conversation"):
        if isinstance(row.get(key), list):
            return _sharegpt_request(row[key], _without(row, key))
    if isinstance(turns := row.get("turns"), list) and isinstance(turns[0], str):
        # The later turns follow answers that the file does not have.
        messages = [{"role": "user", "content": turns[0]}]
        return _without(row, "turns") | {"later_turns": turns[1:], "messages": messages}
    if is_harness_sample(row):
        return _harness_request(row["arguments"])
    return None


def is_harness_sample(row: Row) -> bool:
    """Return whether the row is from lm-eval's sample log."""
    return "arguments" in row and "doc_id" in row


def _without(row: Row, key: str) -> Row:
    return {name: value for name, value in row.items() if name != key}


def _parsed(value: Any, opening: str) -> Any:
    """Return the JSON in a string that begins with `opening`, and any other value unchanged."""
    is_json = isinstance(value, str) and value.lstrip().startswith(opening)
    return parse_json(value, "the request") if is_json else value


def _sharegpt_request(turns: list[Any], rest: Row) -> Row:
    if media := {"image", "images", "video", "videos", "audio", "audios"} & rest.keys():
        raise ConfigError(f"it has {min(media)}, and only text can be tested; remove the row")
    messages = list(map(_sharegpt_message, turns))
    if "system" in rest:
        messages.insert(0, {"role": "system", "content": rest.pop("system")})
    if messages[-1]["role"] == "assistant":
        rest["last_answer"] = messages.pop()
    return rest | {"messages": messages}


def _sharegpt_message(turn: Any) -> Any:
    if isinstance(turn, dict) and "role" in turn:
        return turn
    speaker = str(turn.get("from")) if isinstance(turn, dict) else ""
    if (role := _SPEAKERS.get(speaker, speaker)) not in ("system", "user", "assistant", "tool"):
        raise ConfigError(
            f"a turn from {speaker!r:.40} is not from human, gpt, system or tool; fix it"
        )
    return {"role": role, "content": turn.get("value")}


def _harness_request(arguments: Any) -> Row:
    """Return the first of a sample's requests in lm-eval's log. The others share its context."""
    try:
        request = _numbered(arguments, "gen_args_")[0]
        prompt, second = [*_numbered(request, "arg_"), None][:2]
    except (LookupError, TypeError, ValueError):
        raise ConfigError("arguments holds no request; give lm-eval's log as it is") from None
    settings = dict(second) if isinstance(second, dict) else {"continuation": second}
    settings["max_tokens"] = settings.pop("max_gen_toks", settings.get("max_tokens"))
    if isinstance(prompt, list) and len(prompt) == 1:
        # A chat is a list with its JSON in it.
        prompt = _parsed(prompt[0], "[")
    return settings | {"prompt": prompt}


def _numbered(items: Any, prefix: str) -> Any:
    """Return a list that lm-eval wrote as such or, in later releases, under numbered keys."""
    if isinstance(items, dict):
        return [items[f"{prefix}{number}"] for number in range(len(items))]
    return items
