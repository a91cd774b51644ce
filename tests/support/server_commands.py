"""A real server, started from its command."""

import contextlib

from pytest_trtllm.backends.openai.client import Client
from pytest_trtllm.backends.openai.process import ServerProcess, free_port


@contextlib.contextmanager
def running(command, timeout, route="/v1/models"):
    """Gives its URL once `route` answers. The command takes its port as `{port}`."""
    port = str(free_port())
    client = Client(f"http://127.0.0.1:{port}", "", timeout=10)
    server = ServerProcess([word.replace("{port}", port) for word in command], client.redact)
    try:
        server.wait_until(lambda: client.answers(route), timeout)
        yield client.url
    finally:
        server.stop()
