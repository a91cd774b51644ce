"""Finding the request in a row that another tool wrote: a gateway's log, a batch file or a dataset.

An envelope is a key, such as `body`, under which a log line keeps the request. A route is the path
of the API that was called, such as `/v1/chat/completions`.

These rows contain other people's text, so an error here names keys and never quotes a value.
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

JsonRow = dict[str, Any]

# OpenAI's batch files use the first, Anthropic's the last, and gateways' logs the others.
_ENVELOPES = ("body", "request", "request_body", "payload", "params")
_ROUTE_KEYS = ("url", "path", "endpoint", "route", "uri", "request_path", "request_uri")
_ROUTE = re.compile(r"(?:[A-Z]+ )?(?:https?://[^/\s]+)?(?P<path>/[^\s?#]*)")
_GENERATION_APIS = ("completions", "completion", "generate", "responses", "messages")
# These APIs generate no text, although their requests may have a `prompt` or `messages`.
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
# These keys can only be a prompt.
_REQUEST_KEYS = {"input_ids", "prompt_token_ids", "logits", "prompt", "prompts", "messages"}
# These name a prompt in a dataset, but in a log they may as well be the log line's own message.
_TEXT_KEYS = {"text", "question", "instruction", "input"}
# Beside a logged request these describe the log line, though the reader would take them otherwise.
_LOG_LINE_KEYS = _REQUEST_KEYS | _TEXT_KEYS | {"system", "system_prompt", "context"}
_LOG_LINE_KEYS |= {"image", "images"}  # A cluster's logs name the container's image.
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
    """Raised for a row that does not ask for generated text, such as a request for embeddings.

    Its message says what the row is instead.
    """


def normalised(record: Mapping[str, Any]) -> JsonRow:
    """Return a copy of a record without its null, empty or blank values, and with its keys in snake
    case.
    """
    row: JsonRow = {}
    for key, value in record.items():
        if value in (None, [], {}) or (isinstance(value, str) and not value.strip()):
            continue
        name = column_name(key)
        if name in row:
            raise ConfigError(f"the key {name!r} appears twice; keep one")
        row[name] = value
    return row


def request_in(row: JsonRow) -> JsonRow | None:
    """Return the request in a row of a log or of another tool's dataset, as a completion or a chat
    completion.

    Return None for a row that a user wrote as a prompt. Raise NoGeneration for a request that does
    not generate text.
    """
    if "call_type" in row and "messages" in row:
        return _litellm_request(row)
    request = _unwrap_request(row, None)
    if request is None:
        request = _dataset_request(row)
    if request is not None:
        return request
    route = _route_without_envelope(row)
    if route or api_bodies.is_responses(row) or api_bodies.is_messages(row):
        return _api_request(row, route)
    if row.keys() & _SIGNS_OF_A_LOG or _ends_with_an_answer(row):
        return _api_request(row, None)
    return None


def route_and_body(row: JsonRow) -> tuple[str | None, JsonRow]:
    """Return the API path that a log line names, and its request, which may be the line itself."""
    body = next((body for _, body in _envelopes(row)), row)
    request = {key: value for key, value in body.items() if key not in ("method", *_ROUTE_KEYS)}
    return _route(body) or _route(row), request


def has_envelope(row: JsonRow) -> bool:
    """Return whether the row is a log line with a request nested under a key such as `body` or
    `request`.
    """
    return any(_contains_request(body) for _, body in _envelopes(row))


def is_log_message(row: JsonRow) -> bool:
    """Return whether the row is an ordinary log message with no request.

    Ask this only of a log whose requests are nested under a key such as `body`.
    """
    has_message = bool(row.keys() & {"text", "message", "msg", "event"})
    return has_message and not row.keys() & _REQUEST_KEYS and not has_envelope(row)


def _envelopes(row: JsonRow) -> list[tuple[str, JsonRow]]:
    """Return each key of the row, such as `body`, whose value may be a request, with that value
    parsed and normalised.
    """
    envelopes = []
    for key in _ENVELOPES:
        try:
            value = _parse_if_json(row.get(key), "{")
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


def _contains_request(body: JsonRow) -> bool:
    """Return whether a body has a prompt, either directly or nested under a key such as `body`."""
    return bool(body.keys() & (_REQUEST_KEYS | _TEXT_KEYS)) or has_envelope(body)


def _unwrap_request(row: JsonRow, outer_route: str | None) -> JsonRow | None:
    """Return the request that is nested in a log line, merged with the line's other keys, or None
    if there is none.

    `outer_route` is the API path that an enclosing envelope named, if any. Keys of the line that
    could be mistaken for part of the request are renamed. A route without a prompt raises
    NoGeneration.
    """
    requests_first = sorted(_envelopes(row), key=lambda pair: not _contains_request(pair[1]))
    for key, body in requests_first:
        route = _route(body) or _route(row) or outer_route
        if not _contains_request(body):
            if route:
                raise NoGeneration(f"{route:.60} without a prompt")
            continue
        request = _unwrap_request(body, route) or _api_request(body, route)
        log_fields = {name: row[name] for name in row if name not in (key, "method", *_ROUTE_KEYS)}
        ambiguous_keys = set(_LOG_LINE_KEYS)
        if request.keys() & _LENGTH_KEYS:
            ambiguous_keys.add("output_tokens")  # It counts what was generated.
        for name in sorted(ambiguous_keys & log_fields.keys()):
            log_fields[f"{name}_of_the_log_line"] = log_fields.pop(name)
        return log_fields | request
    return None


def _route_without_envelope(row: JsonRow) -> str | None:
    """Return the API path of a row that is itself the request, or None if it names none.

    A `url` or `path` counts only if it looks like an API's, as in a dataset it may be the text's
    source.
    """
    route = _route(row)
    if not route or "method" in row or "/v1/" in route:
        return route
    is_api = route.rpartition("/")[2] in (*_GENERATION_APIS, *_OTHER_APIS)
    return route if is_api and "model" in row else None


def _route(row: JsonRow) -> str | None:
    """Return the URL path under a key of the row such as `url` or `endpoint`, or None if there is
    none.
    """
    for key in _ROUTE_KEYS:
        if isinstance(row.get(key), str) and (match := _ROUTE.match(row[key])):
            return match["path"].rstrip("/") or "/"
    return None


def _api_of(route: str, body: JsonRow) -> str:
    """Return the API that a route names, which is its last part, such as "completions".

    Raise NoGeneration unless the route and the body ask for a chat or a completion.
    """
    api = route.rpartition("/")[2]
    has_prompt = bool(body.keys() & _REQUEST_KEYS)
    # A gateway may have routes of its own, and then the body decides.
    if api in _OTHER_APIS or not (has_prompt or api in _GENERATION_APIS):
        raise NoGeneration(f"{route:.60}")
    if not has_prompt and "text" in body and "input" not in body and api != "generate":
        # Only SGLang's /generate takes its prompt as `text`. Elsewhere that is the log's message.
        raise NoGeneration(f"{route:.60} without a prompt")
    return api


def _api_request(body: JsonRow, route: str | None) -> JsonRow:
    """Return a request body of any supported API as a completion or a chat completion.

    `route` is the API path that it was sent to. If that is None, the body's keys decide which API
    it is.
    """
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


def _refuse_embeddings(body: JsonRow) -> None:
    """Raise NoGeneration if a body with a `model`, an `input` and no route is a request for
    embeddings.

    If it could as well be for the Responses API, raise a ConfigError that asks for its URL.
    """
    if body.keys() & {"encoding_format", "dimensions"} or isinstance(body["input"], list):
        raise NoGeneration("embeddings")
    if body.keys() <= {"model", "input", "user"}:
        raise ConfigError(
            "a request with only a model and an input may be for the Responses API or for "
            'embeddings; add "url": "/v1/responses" or "url": "/v1/embeddings" to the row'
        )


def _litellm_request(row: JsonRow) -> JsonRow:
    """Return the request in LiteLLM's standard logging payload.

    Its `messages` are the prompt of any kind of call, and `model_parameters` the rest of the body.
    """
    call_type = str(row["call_type"]).strip().lower()
    # The name of an asynchronous call begins with an "a".
    route = _LITELLM_ROUTES.get(call_type) or _LITELLM_ROUTES.get(call_type.removeprefix("a"))
    if route is None:
        raise NoGeneration(f"{call_type:.60}")
    prompt = row["messages"]
    parameters = _parse_if_json(row.get("model_parameters"), "{")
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


def _ends_with_an_answer(row: JsonRow) -> bool:
    """Return whether the row includes the model's answer, as OpenAI's and Alpaca's fine-tuning rows
    do.
    """
    if "instruction" in row and "output" in row:
        return True
    messages = row.get("messages")
    last = messages[-1] if isinstance(messages, list) else None
    return isinstance(last, dict) and last.get("role") == "assistant"


def _dataset_request(row: JsonRow) -> JsonRow | None:
    """Return the request in a row of Alpaca, ShareGPT, MT-Bench or lm-eval's sample log, or None
    for any other row.

    An Alpaca row counts only if it has an `input` to join to its `instruction`.
    """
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
    turns = row.get("turns")
    if isinstance(turns, list) and isinstance(turns[0], str):
        # The later turns follow answers that the file does not have.
        messages = [{"role": "user", "content": turns[0]}]
        return _without(row, "turns") | {"later_turns": turns[1:], "messages": messages}
    if is_harness_sample(row):
        return _harness_request(row["arguments"])
    return None


def is_harness_sample(row: JsonRow) -> bool:
    """Return whether the row is from lm-eval's sample log."""
    return "arguments" in row and "doc_id" in row


def _without(row: JsonRow, key: str) -> JsonRow:
    """Return a copy of the row without this key."""
    return {name: value for name, value in row.items() if name != key}


def _parse_if_json(value: Any, opening: str) -> Any:
    """Return the parsed JSON if the value is a string that begins with `opening`, and otherwise the
    value itself.
    """
    is_json = isinstance(value, str) and value.lstrip().startswith(opening)
    return parse_json(value, "the request") if is_json else value


def _sharegpt_request(turns: list[Any], other_fields: JsonRow) -> JsonRow:
    """Return a ShareGPT conversation as a chat request, together with the row's `other_fields`.

    A final answer of the assistant is taken out of the messages. Video or audio is a ConfigError.
    """
    if media := {"video", "videos", "audio", "audios"} & other_fields.keys():
        raise ConfigError(f"it has {min(media)}, which a chat cannot take here; remove the row")
    messages = list(map(_sharegpt_message, turns))
    if "system" in other_fields:
        messages.insert(0, {"role": "system", "content": other_fields.pop("system")})
    if messages[-1]["role"] == "assistant":
        other_fields["last_answer"] = messages.pop()
    return other_fields | {"messages": messages}


def _sharegpt_message(turn: Any) -> Any:
    """Return a ShareGPT turn, with `from` and `value`, as a chat message. One that has a `role` is
    unchanged.
    """
    if isinstance(turn, dict) and "role" in turn:
        return turn
    speaker = str(turn.get("from")) if isinstance(turn, dict) else ""
    role = _SPEAKERS.get(speaker, speaker)
    if role not in ("system", "user", "assistant", "tool"):
        raise ConfigError(
            f"a turn from {speaker!r:.40} is not from human, gpt, system or tool; fix it"
        )
    return {"role": role, "content": turn.get("value")}


def _harness_request(arguments: Any) -> JsonRow:
    """Return the prompt and settings of the first request in the `arguments` of a sample that
    lm-eval logged.

    The sample's other requests have the same context, so they are left out.
    """
    try:
        request = _numbered_items(arguments, "gen_args_")[0]
        prompt, *other_arguments = _numbered_items(request, "arg_")
    except (LookupError, TypeError, ValueError):
        raise ConfigError("arguments contains no request; give lm-eval's log as it is") from None
    # The second argument is the generation settings, or the continuation to score.
    second = other_arguments[0] if other_arguments else None
    settings = dict(second) if isinstance(second, dict) else {"continuation": second}
    settings["max_tokens"] = settings.pop("max_gen_toks", settings.get("max_tokens"))
    if isinstance(prompt, list) and len(prompt) == 1:
        # lm-eval logs a chat as a list whose only item is the messages' JSON.
        prompt = _parse_if_json(prompt[0], "[")
    return settings | {"prompt": prompt}


def _numbered_items(items: Any, prefix: str) -> Any:
    """Return a dict with the keys PREFIX0, PREFIX1 and so on as a list, and any other value
    unchanged.

    Early releases of lm-eval log lists, and later ones such dicts.
    """
    if isinstance(items, dict):
        return [items[f"{prefix}{number}"] for number in range(len(items))]
    return items
