"""JSON over HTTP to one server, with a deadline, bounded retries and a key that stays secret."""

from __future__ import annotations

import asyncio
import contextlib
import re
import ssl
import sys
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import httpx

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


class NotFound(Refused):
    """The server has no such route."""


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
            usable = parts.scheme in ("http", "https") and parts.port != 0 and httpx.URL(url).host
        except (ValueError, httpx.InvalidURL):
            usable = False
        if not usable or " " in url:
            raise ConfigError(f"url is {url!r}; give an address such as http://localhost:8000")
        self.url = url.rstrip("/").removesuffix("/v1")
        self._key, self._key_forms, self._timeout = key, _forms(key), timeout
        self._certificates = ssl.create_default_context()
        # The bytes received so far of each unfinished reply.
        self._received: dict[httpx.Response, int] = {}

    def redact(self, text: str) -> str:
        return self._key_forms.sub("***", text) if self._key else text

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
        return self._parsed(path, self.send(path))

    def optional(self, path: str) -> str:
        """The page's text; empty where a release lacks it, or a gateway does not pass it on."""
        try:
            return self.send(path).decode(errors="replace")
        except (Refused, ConfigError):
            return ""

    def facts(self, path: str) -> Mapping[str, Any]:
        """An optional page that holds a JSON object."""
        with contextlib.suppress(ValueError):
            if isinstance(found := input_limits.bounded_json(self.optional(path)), dict):
                return found
        return {}

    def post(self, path: str, body: Mapping[str, Any]) -> list[Any]:
        """The events of a streamed reply, or the whole reply as one event."""
        reply = self.send(path, body)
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
        return repr(self.redact(reply[:10_000].decode(errors="replace"))[:500])

    def send(self, path: str, body: Any = None) -> bytes:
        """The reply as it came. With no body, it is a GET."""
        for pause in RETRY_PAUSES:
            try:
                return self._once(path, body, self._timeout)
            except Unreachable as error:
                print(f"{error}; trying again in {pause:g} s", file=sys.stderr)
                time.sleep(pause)
        try:
            return self._once(path, body, self._timeout)
        except Unreachable as error:
            raise EngineError(
                f"{error}, at the last of {len(RETRY_PAUSES) + 1} tries; check that the server "
                "is running, and read its log"
            ) from None

    def _once(self, path: str, body: Any, timeout: float) -> bytes:
        where = self.url + path
        try:
            # httpx's own timeouts start anew with each byte, so a trickle would never end.
            response, reply = asyncio.run(asyncio.wait_for(self._transfer(where, body), timeout))
        except asyncio.TimeoutError:
            raise EngineError(
                f"{where} did not finish its answer in {timeout:g} s; "
                "if the server is only slow, raise the option timeout"
            ) from None
        except (OSError, httpx.TransportError) as error:
            raise Unreachable(f"{where} failed: {self.redact(repr(error))[:500]}") from None
        if response.status_code == 200:
            return reply
        answered = f"{where} answered HTTP {response.status_code}"
        if response.is_redirect:
            target = self._excerpt(response.headers.get("Location", "").encode())
            raise ConfigError(f"{answered}, a redirect to {target}; give that address as the url")
        if response.status_code in (401, 403):
            raise ConfigError(
                f"{answered} to a request {'with' if self._key else 'without'} an API key; put "
                "the right one in TRTLLM_TEST_API_KEY, or in the variable that api_key_env names"
            )
        if response.status_code == 404:
            raise NotFound(f"{answered}: {self._excerpt(reply)}")
        kind = Unreachable if response.status_code in _BUSY else Refused
        raise kind(f"{answered}: {self._excerpt(reply)}")

    async def _transfer(self, url: str, body: Any) -> tuple[httpx.Response, bytes]:
        headers = {"Accept-Encoding": "identity"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        async with (
            httpx.AsyncClient(verify=self._certificates, trust_env=False, timeout=None) as client,
            client.stream("POST" if body else "GET", url, json=body, headers=headers) as response,
        ):
            reply = bytearray()
            try:
                async for piece in response.aiter_raw():
                    reply += piece
                    self._received[response] = len(reply)
                    # Together, as each of many requests may get a reply without end.
                    if sum(self._received.copy().values()) > input_limits.REPLY_BYTES:
                        raise EngineError(
                            f"the unfinished replies of {url} are over "
                            f"{input_limits.REPLY_BYTES:,} bytes; {_ASK_LESS}"
                        )
            finally:
                self._received.pop(response, None)
            return response, bytes(reply)


def _forms(key: str) -> re.Pattern[str]:
    """The key as it is, and as JSON, a URL or `repr` would escape it."""
    letters = [
        rf"(?:\\{{0,3}}{re.escape(letter)}|(?i:%{ord(letter):02x}|\\{{1,2}}u{ord(letter):04x}))"
        for letter in key
    ]
    return re.compile("".join(letters[:_KEY_START] + [f"{one}?" for one in letters[_KEY_START:]]))
