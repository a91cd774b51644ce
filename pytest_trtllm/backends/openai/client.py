"""JSON over HTTP to one server, with a deadline, bounded retries and a key that stays secret."""

from __future__ import annotations

import asyncio
import contextlib
import re
import ssl
import sys
import time
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx

from ...core import input_limits
from ...core.errors import ConfigError, EngineError
from ...core.media import Media
from ...core.redaction import Secrets

# The seconds to wait before each retry.
RETRY_PAUSES = (0.5, 2.0, 4.0)
_BUSY_STATUSES = (429, 502, 503, 504)
_READINESS_TIMEOUT = 10.0
# The payload of a `data:` line in a stream of server-sent events.
_EVENT_DATA = re.compile(rb"(?<![^\r\n])data:([^\r\n]*)")
_ASK_FOR_LESS = "ask for fewer tokens or logprobs, or lower the option concurrency"
# A message quotes this many characters of a reply. Many more bytes are redacted before that cut,
# so that it cannot leave a part of the key showing.
_EXCERPT_LENGTH = 500
_REDACTED_BYTES = 10_000


class Refused(EngineError):
    """The server answered with an error that trying again would not cure."""


class NotFound(Refused):
    """The server has no such route."""


class Unreachable(EngineError):
    """The server is down or busy, perhaps only for now."""


class Upload(NamedTuple):
    """The body of a multipart request: a form's fields, and the file for its field `file`."""

    form: Mapping[str, str]
    file: Media


class Client:
    """An HTTP client for the host in `url` alone: it uses no proxy and follows no redirect.

    `key` is the API key, which may be empty. `timeout` is the seconds allowed for each attempt at a
    request, until the last byte of its reply. Several threads may share one client.
    """

    def __init__(self, url: str, key: str, timeout: float) -> None:
        _check_url(url)
        self.url = url.rstrip("/").removesuffix("/v1")
        self._key = key
        self._secrets = Secrets(api_key=key)
        self._timeout = timeout
        self._certificates = ssl.create_default_context()
        # The number of bytes received so far of each unfinished reply.
        self._received: dict[httpx.Response, int] = {}

    def redact(self, text: str) -> str:
        """Return the text with the API key masked, also where it is escaped or cut short."""
        return self._secrets.hide_api_key(text)

    def answers(self, path: str) -> bool:
        """Try one short GET of `path`, and return False if the server is down, busy or too slow.

        This is for a server that is still loading, which may already have opened its port. A
        refusal, such as a 404, is raised.
        """
        try:
            self._send_once(path, None, min(self._timeout, _READINESS_TIMEOUT))
        except Refused:
            raise
        except EngineError:
            return False
        return True

    def get(self, path: str) -> Any:
        """GET `path`, with retries, and return the reply parsed as JSON."""
        return self._parse_json(path, self.send(path))

    def optional_text(self, path: str) -> str:
        """GET `path` and return its text, or an empty string if the server refuses.

        A release may lack the route, or a gateway may not pass it on.
        """
        try:
            return self.send(path).decode(errors="replace")
        except (Refused, ConfigError):
            return ""

    def optional_json(self, path: str) -> Mapping[str, Any]:
        """GET `path` and return its JSON object; empty if it is refused or is anything else."""
        with contextlib.suppress(ValueError):
            value = input_limits.bounded_json(self.optional_text(path))
            if isinstance(value, dict):
                return value
        return {}

    def post(self, path: str, body: Mapping[str, Any]) -> list[Any]:
        """POST `body` as JSON, and return the reply as a list of parsed events.

        A streamed reply has one entry for each server-sent event. Any other reply has one in all.
        """
        reply = self.send(path, body)
        if not body.get("stream"):
            return [self._parse_json(path, reply)]
        # This bounds the number of values in all the events together, before any is parsed.
        most_values = sum(reply.count(mark) for mark in (b"data:", b",", b"[", b"{"))
        if most_values > input_limits.VALUES:
            raise EngineError(
                f"{self.url}{path} sent over {input_limits.VALUES:,} values; {_ASK_FOR_LESS}"
            )
        events = (data.strip() for data in _EVENT_DATA.findall(reply))
        return [self._parse_json(path, event) for event in events if event != b"[DONE]"]

    def upload(self, path: str, body: Upload) -> Any:
        """POST a form with a file, with retries, and return the reply parsed as JSON."""
        return self._parse_json(path, self.send(path, body))

    def _parse_json(self, path: str, reply: bytes) -> Any:
        """Return the JSON value in a reply or an event that came from `path`.

        Raise EngineError if it is not JSON or is too large, and Refused if it reports an error.
        """
        try:
            value = input_limits.bounded_json(reply.decode("utf-8-sig"))
        except ConfigError as error:
            raise EngineError(f"the reply of {self.url}{path} is refused: {error}") from None
        except ValueError:
            raise EngineError(
                f"{self.url}{path} did not answer in JSON: {self._excerpt(reply)}. "
                "Check that the url is the server's own"
            ) from None
        if isinstance(value, dict) and (value.get("error") or value.get("object") == "error"):
            raise Refused(f"{self.url}{path} reported an error: {self._excerpt(reply)}")
        return value

    def _excerpt(self, reply: bytes) -> str:
        """Return the start of a reply for an error message, quoted and with the API key masked."""
        text = self.redact(reply[:_REDACTED_BYTES].decode(errors="replace"))
        return repr(text[:_EXCERPT_LENGTH])

    def send(self, path: str, body: Any = None) -> bytes:
        """POST `body` to `path`, or GET it if there is no body, and return the reply's raw bytes.

        While the server is down or busy, retry a few times, and then raise EngineError.
        """
        for pause in RETRY_PAUSES:
            try:
                return self._send_once(path, body, self._timeout)
            except Unreachable as error:
                print(f"{error}; trying again in {pause:g} s", file=sys.stderr)
                time.sleep(pause)
        try:
            return self._send_once(path, body, self._timeout)
        except Unreachable as error:
            raise EngineError(
                f"{error}, at the last of {len(RETRY_PAUSES) + 1} tries; check that the server "
                "is running, and read its log"
            ) from None

    def _send_once(self, path: str, body: Any, timeout: float) -> bytes:
        """Make one attempt at a request, within `timeout` seconds, and return the body of a 200.

        Raise Unreachable where a retry may help, ConfigError for a redirect or a rejected key,
        Refused for any other status, and EngineError for a timeout.
        """
        url = self.url + path
        try:
            # httpx's own timeouts start anew with each byte, so a trickle would never end.
            response, reply = asyncio.run(asyncio.wait_for(self._transfer(url, body), timeout))
        except asyncio.TimeoutError:
            raise EngineError(
                f"{url} did not finish its answer in {timeout:g} s; "
                "if the server is only slow, raise the option timeout"
            ) from None
        except httpx.ConnectError as error:
            cause = self.redact(str(error))[:_EXCERPT_LENGTH]
            raise Unreachable(f"cannot connect to {url} ({cause})") from None
        except (OSError, httpx.TransportError) as error:
            cause = self.redact(repr(error))[:_EXCERPT_LENGTH]
            raise Unreachable(f"{url} failed: {cause}") from None
        status = response.status_code
        if status == HTTPStatus.OK:
            return reply
        answered = f"{url} answered HTTP {status}"
        if response.is_redirect:
            target = self._excerpt(response.headers.get("Location", "").encode())
            raise ConfigError(f"{answered}, a redirect to {target}; give that address as the url")
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise ConfigError(
                f"{answered} to a request {'with' if self._key else 'without'} an API key; put "
                "the right one in TRTLLM_TEST_API_KEY, or in the variable that api_key_env names"
            )
        if status == HTTPStatus.NOT_FOUND:
            raise NotFound(f"{answered}: {self._excerpt(reply)}")
        error_class = Unreachable if status in _BUSY_STATUSES else Refused
        raise error_class(f"{answered}: {self._excerpt(reply)}")

    async def _transfer(self, url: str, body: Any) -> tuple[httpx.Response, bytes]:
        """Send one HTTP request, and return the response with its whole body, whatever its status.

        Raise EngineError if this client's unfinished replies together exceed the size limit.
        """
        headers = {"Accept-Encoding": "identity"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        content: dict[str, Any] = {"json": body}
        if isinstance(body, Upload):
            # Some servers go by the suffix. The file's own name is none of their business.
            mime_type = body.file.mime_type
            file = (mime_type.replace("/", "."), body.file.data, mime_type)
            content = {"data": body.form, "files": {"file": file}}
        async with (
            httpx.AsyncClient(verify=self._certificates, trust_env=False, timeout=None) as client,
            client.stream("POST" if body else "GET", url, headers=headers, **content) as response,
        ):
            reply = bytearray()
            try:
                async for piece in response.aiter_raw():
                    reply += piece
                    self._received[response] = len(reply)
                    # The limit is on the sum, as each of many requests may get an endless reply.
                    if sum(self._received.copy().values()) > input_limits.REPLY_BYTES:
                        raise EngineError(
                            f"the unfinished replies of {url} are over "
                            f"{input_limits.REPLY_BYTES:,} bytes; {_ASK_FOR_LESS}"
                        )
            finally:
                self._received.pop(response, None)
            return response, bytes(reply)


def _check_url(url: str) -> None:
    """Raise ConfigError unless `url` is an HTTP(S) address with no user name, query or fragment."""
    if set("@?#") & set(url):
        # The message does not quote the url, as those parts are where a secret would be.
        raise ConfigError(
            "the url has a user name, a query or a fragment; give the bare address, and "
            "put an API key in the environment (see the option api_key_env)"
        )
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.port != 0 and httpx.URL(url).host
    except (ValueError, httpx.InvalidURL):
        usable = False
    if not usable or " " in url:
        raise ConfigError(f"url is {url!r}; give an address such as http://localhost:8000")
