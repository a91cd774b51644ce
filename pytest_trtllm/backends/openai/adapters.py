"""LoRA adapters on a server that lists them in /v1/models and can load more while it runs."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from ...core.errors import ConfigError, EngineError
from ...core.generation import Adapter
from .. import adapter_files
from .client import Client, Refused

# This starts the name of an adapter that a run loaded, so that no other run relies on it staying.
_TEMPORARY_PREFIX = "pytest-trtllm-"
_DIGEST_LENGTH = 16


class ListedAdapters:
    """Finds adapters on a server or loads them there, and unloads those that it loaded.

    `routes` is the prefix of the routes that load and unload. For messages, `preload_flag` is the
    server's flag for adapters that it starts with, and `loading_needs` is what it must be started
    with to load one later.
    """

    def __init__(self, client: Client, routes: str, preload_flag: str, loading_needs: str) -> None:
        self._client = client
        self._routes = routes
        self._preload_flag = preload_flag
        self._loading_needs = loading_needs
        self._loaded: list[str] = []

    def name_of(self, adapter: Adapter) -> str:
        """Return the server's name for the adapter, first loading it there if that is needed.

        An adapter with a `name` must already be on the server, or ConfigError is raised. Any other
        is looked up by its folder, and is loaded for this run if the server lacks it.
        """
        cards = self._client.get("/v1/models")["data"]
        folders = {card["id"]: card.get("root") for card in cards if card.get("parent")}
        path = str(Path(adapter.path).resolve())
        preloaded = (
            name
            for name, folder in folders.items()
            if folder == path and not adapter.copy and not name.startswith(_TEMPORARY_PREFIX)
        )
        name = adapter.name or next(preloaded, None)
        if not name:
            name = _TEMPORARY_PREFIX + adapter_files.content_digest(adapter)[:_DIGEST_LENGTH]
        if name in folders:
            return name
        advice = f"start it with --enable-lora {self._preload_flag} {adapter.name or 'NAME'}={path}"
        if adapter.name:
            raise ConfigError(f"the server has no adapter {name!r} among {[*folders]}; {advice}")
        body = {"lora_name": name, "lora_path": path}
        try:
            self._client.send(f"{self._routes}/load_lora_adapter", body)
        except Refused as error:
            raise ConfigError(
                f"the server did not load the adapter {path}: {error}. Start it with "
                f"{self._loading_needs} where it sees that folder, or {advice}"
            ) from None
        self._loaded.append(name)
        return name

    def unload(self) -> None:
        """Unload from the server the adapters that this run loaded, giving up at any error."""
        with suppress(EngineError, ConfigError):
            while self._loaded:
                body = {"lora_name": self._loaded.pop()}
                self._client.send(f"{self._routes}/unload_lora_adapter", body)
