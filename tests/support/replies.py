"""Recording a real server's replies, and playing them back where that server is missing."""

import contextlib
import gzip
import json
import threading
from collections import defaultdict

import httpx

from pytest_trtllm.store.files import temporary_path_for

from .openai_servers import serving


@contextlib.contextmanager
def recorded(path, url, *, is_recording, trim, replay):
    """Give a URL for the server at `url`, and if `is_recording` write its replies to `path`.

    `trim` is as for `Recorder`. If `url` is None, the app that `replay(path)` makes answers.
    """
    if not url:
        with serving(replay(path)) as replay_url:
            yield replay_url
    elif not is_recording:
        yield url
    else:
        with serving(recorder := Recorder(url, trim)) as recorder_url:
            yield recorder_url
        write_exchanges(path, recorder.exchanges)


def exchanges(path):
    """Return each recorded request's route and body, and its reply's status and text."""
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


def write_exchanges(path, rows):
    """Write a recording that `exchanges` reads."""
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    with temporary_path_for(path) as draft:
        draft.write_bytes(gzip.compress(lines.encode(), mtime=0))
        draft.replace(path)


def _body(http):
    """Read a request's JSON body, which is None for a GET."""
    return json.loads(http.rfile.read(int(http.headers["Content-Length"] or 0)) or "null")


class Gateway:
    """Passes each request on to the server at `url`, except those for the `hidden` routes."""

    def __init__(self, url, hidden=()):
        self.url, self.hidden = url, hidden
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.client = httpx.Client(timeout=None, trust_env=False, limits=limits)

    def handle(self, http):
        """Answer one HTTP request."""
        http.send(*self.reply(http.path, _body(http)))

    def reply(self, route, body):
        """Return the status and the text of the reply to a request."""
        if route in self.hidden:
            return 404, ""
        response = self.client.request("POST" if body else "GET", self.url + route, json=body)
        return response.status_code, response.text


class Recorder(Gateway):
    """A gateway that keeps its exchanges. `trim(route, text)` returns what to keep of a reply."""

    def __init__(self, url, trim):
        super().__init__(url)
        self.trim, self.exchanges = trim, []

    def reply(self, route, body):
        """Return the server's status and its trimmed reply, and keep both."""
        status, text = super().reply(route, body)
        text = self.trim(route, text)
        self.exchanges.append([route, body, status, text])
        return status, text


class Replay:
    """Gives a request's recorded replies in their order, and then the last one again.

    `command` is the one that records them, for the message about an unknown request.
    """

    def __init__(self, path, command):
        self.command, self.lock, self.replies = command, threading.Lock(), defaultdict(list)
        for route, body, *reply in exchanges(path):
            self.replies[route, json.dumps(body, sort_keys=True)].append(reply)

    def handle(self, http):
        """Answer one HTTP request."""
        body = _body(http)
        with self.lock:
            reply = self.reply(http.path, body)
        # A refusal could pass for a fault that a test expects, and a redirect cannot.
        step = f"the server was never asked that; record again with {self.command}"
        return http.send(*reply) if reply else http.send(307, "", Location=step)

    def reply(self, route, body):
        """Return the status and the text of the next reply to a request, or None if it has none."""
        replies = self.replies[route, json.dumps(body, sort_keys=True)]
        return replies.pop(0) if replies[1:] else next(iter(replies), None)
