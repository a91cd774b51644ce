"""JSON over HTTP to one server, with a deadline, bounded retries and a key that stays secret."""

from __future__ import annotations

import contextlib
import http.client
import json
import re
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from ...core import input_limits
from ...core.errors import ConfigError, EngineError

RETRY_PAUSES = (0.5, 2.0, 4.0)
_BUSY = (429, 502, 503, 504)
_GLANCE = 10.0
_DATA = re.compile(rb"(?<![^\r\n])data:([^\r\n]*)")
_ASK_LESS = "ask for fewer tokens or logprobs, or lower the option concurrency"
# This much of a key is blanked even where the rest was cut off.
_KEY_START = 16


class Refused(EngineError):
    """The server answered with an error that trying again would not cure."""


class Unreachable(EngineError):
    """The server is down or busy, perhaps only for now."""


class Client:
    """Talks to the host in `url` alone: it uses no proxy and follows no redirect."""

    def __init__(self, url: str, key: str, timeout: float) -> None:
        if set("@?#") & set(url):
            # Not quoted, as that is where a secret would be.
            raise ConfigError(
                "the url has a user name, a query or a fragment; give the bare address, and "
                "put an API key in the environment (see the option api_key_env)"
            )
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
            usable = parts.scheme in ("http", "https") and self._host and " " not in url
        except ValueError:
            usable = False
        if not usable:
            raise ConfigError(f"url is {url!r}; give an address such as http://localhost:8000")
        self._secure = parts.scheme == "https"
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        self._key, self._timeout = key, timeout
        self.url = f"{parts.scheme}://{parts.netloc}{self._root}"
        self._key_forms = _forms(key)
        self._cancelled = threading.Event()
        # The bytes received so far on each open connection.
        self._open: dict[socket.socket, int] = {}

    def redact(self, text: str) -> str:
        return self._key_forms.sub("***", text) if self._key else text

    @contextlib.contextmanager
    def cancelling(self) -> Iterator[None]:
        """Meanwhile, the requests of all threads fail at once."""
        self._cancelled.set()
        for connection in self._open.copy():
            _cut(connection)
        try:
            yield
        finally:
            self._cancelled.clear()

    def answers(self, path: str) -> bool:
        """One try, for a server that may still be loading, and may already hold its port."""
        try:
            self._once(path, None, min(self._timeout, _GLANCE))
        except Refused:
            raise
        except EngineError:
            return False
        return True

    def get(self, path: str) -> Any:
        return self._parsed(path, self._exchange(path, None))

    def optional(self, path: str) -> str:
        """The page's text; empty where a release lacks it, or a gateway does not pass it on."""
        try:
            return self._exchange(path, None).decode(errors="replace")
        except (Refused, ConfigError):
            return ""

    def facts(self, path: str) -> Mapping[str, Any]:
        """An optional page that holds a JSON object."""
        with contextlib.suppress(ValueError):
            if isinstance(found := _json(self.optional(path)), dict):
                return found
        return {}

    def post(self, path: str, body: Mapping[str, Any]) -> list[Any]:
        """The events of a streamed reply, or the whole reply as one event."""
        reply = self._exchange(path, json.dumps(body).encode())
        if not body.get("stream"):
            return [self._parsed(path, reply)]
        if sum(map(reply.count, (b"data:", b",", b"[", b"{"))) > input_limits.VALUES:
            raise EngineError(
                f"{self.url}{path} sent over {input_limits.VALUES:,} values; {_ASK_LESS}"
            )
        lines = (line.strip() for line in _DATA.findall(reply))
        return [self._parsed(path, event) for event in lines if event != b"[DONE]"]

    def _parsed(self, path: str, reply: bytes) -> Any:
        try:
            value = _json(reply.decode("utf-8-sig"))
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
        return repr(self.redact(reply[:10_000].decode(errors="replace"))[:500])

    def _exchange(self, path: str, body: bytes | None) -> bytes:
        for pause in RETRY_PAUSES:
            try:
                return self._once(path, body, self._timeout)
            except Unreachable as error:
                if self._cancelled.is_set():
                    raise
                print(f"{error}; trying again in {pause:g} s", file=sys.stderr)
                self._cancelled.wait(pause)
        try:
            return self._once(path, body, self._timeout)
        except Unreachable as error:
            raise EngineError(
                f"{error}, at the last of {len(RETRY_PAUSES) + 1} tries; check that the server "
                "is running, and read its log"
            ) from None

    def _once(self, path: str, body: bytes | None, timeout: float) -> bytes:
        where = self.url + path
        deadline = time.monotonic() + timeout
        try:
            response, reply = self._transfer(path, body, deadline)
        except (OSError, http.client.HTTPException) as error:
            if time.monotonic() < deadline:
                raise Unreachable(f"{where} failed: {self.redact(str(error))[:500]}") from None
        # A reply of no stated length that was cut at the deadline looks complete.
        if time.monotonic() >= deadline:
            raise EngineError(
                f"{where} did not finish its answer in {timeout:g} s; "
                "if the server is only slow, raise the option timeout"
            )
        if response.status == 200:
            return reply
        answered = f"{where} answered HTTP {response.status}"
        if 300 <= response.status < 400:
            target = self._excerpt(response.getheader("Location", "").encode())
            raise ConfigError(f"{answered}, a redirect to {target}; give that address as the url")
        if response.status in (401, 403):
            raise ConfigError(
                f"{answered} to a request {'with' if self._key else 'without'} an API key; put "
                "the right one in TRTLLM_TEST_API_KEY, or in the variable that api_key_env names"
            )
        kind = Unreachable if response.status in _BUSY else Refused
        raise kind(f"{answered}: {self._excerpt(reply)}")

    def _transfer(
        self, path: str, body: bytes | None, deadline: float
    ) -> tuple[http.client.HTTPResponse, bytes]:
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        kind = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        left = deadline - time.monotonic()
        connection = kind(self._host, self._port or kind.default_port, timeout=left)
        with contextlib.closing(connection):
            connection.connect()
            # A socket's own timeout starts anew with each byte, so a trickle would never end.
            alarm = threading.Timer(deadline - time.monotonic(), _cut, [line := connection.sock])
            alarm.start()
            self._open[line] = 0
            try:
                if self._cancelled.is_set():
                    raise ConnectionAbortedError("another request failed")
                connection.request("POST" if body else "GET", self._root + path, body, headers)
                with connection.getresponse() as response:
                    return response, self._read(path, line, response)
            finally:
                alarm.cancel()
                del self._open[line]

    def _read(self, path: str, line: socket.socket, response: http.client.HTTPResponse) -> bytes:
        reply = bytearray()
        while (piece := response.read(2**16)) and not self._cancelled.is_set():
            reply += piece
            self._open[line] = len(reply)
            # Together, as each of many requests may get a reply without end.
            if sum(self._open.copy().values()) > input_limits.REPLY_BYTES:
                raise EngineError(
                    f"the unfinished replies of {self.url}{path} are over "
                    f"{input_limits.REPLY_BYTES:,} bytes; {_ASK_LESS}"
                )
        if response.length:
            raise http.client.IncompleteRead(bytes(reply), response.length)
        return bytes(reply)


def _json(text: str) -> Any:
    input_limits.check_values(text)
    try:
        input_limits.check_depth(value := json.loads(text))
    except RecursionError:
        raise input_limits.too_deep() from None
    return value


def _forms(key: str) -> re.Pattern[str]:
    """The key as it is, and as JSON, a URL or `repr` would escape it."""
    letters = [
        rf"(?:\\{{0,3}}{re.escape(letter)}|(?i:%{ord(letter):02x}|\\{{1,2}}u{ord(letter):04x}))"
        for letter in key
    ]
    return re.compile("".join(letters[:_KEY_START] + [f"{one}?" for one in letters[_KEY_START:]]))


def _cut(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
