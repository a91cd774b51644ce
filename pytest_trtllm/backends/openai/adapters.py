"""LoRA adapters on a server that lists them in /v1/models and can load more while it runs."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from ...core.errors import ConfigError, EngineError
from ...core.generation import Adapter
from .. import adapter_files
from .client import Client, Refused

# Marks the adapters that a run loaded, so that no other run relies on them staying.
_OURS = "pytest-trtllm-"


class ListedAdapters:
    """Finds or loads adapters, and unloads those that it loaded.

    `routes` is the prefix of the routes that load and unload. `preload_flag` is the server's flag
    for adapters that it starts with, and `loading_needs` what it needs to load one later.
    """

    def __init__(self, client: Client, routes: str, preload_flag: str, loading_needs: str) -> None:
        self._client = client
        self._routes = routes
        self._preload_flag = preload_flag
        self._loading_needs = loading_needs
        self._loaded: list[str] = []

    def name_of(self, adapter: Adapter) -> str:
        """Return the server's name for the adapter, matched by name or else by folder.

        An adapter without a name that the server lacks is loaded for the run.
        """
        cards = self._client.get("/v1/models")["data"]
        roots = {card["id"]: card.get("root") for card in cards if card.get("parent")}
        path = str(Path(adapter.path).resolve())
        matches = (n for n, root in roots.items() if root == path and not n.startswith(_OURS))
        name = adapter.name or next(matches, None) or _OURS + adapter_files.content(adapter)[:16]
        if name in roots:
            return name
        step = f"start it with --enable-lora {self._preload_flag} {adapter.name or 'NAME'}={path}"
        if adapter.name:
            raise ConfigError(f"the server has no adapter {name!r} among {[*roots]}; {step}")
        body = {"lora_name": name, "lora_path": path}
        try:
            self._client.send(f"{self._routes}/load_lora_adapter", body)
        except Refused as error:
            raise ConfigError(
                f"the server did not load the adapter {path}: {error}. Start it with "
                f"{self._loading_needs} where it sees that folder, or {step}"
            ) from None
        self._loaded.append(name)
        return name

    def unload(self) -> None:
        with suppress(EngineError, ConfigError):
            while self._loaded:
                body = {"lora_name": self._loaded.pop()}
                self._client.send(f"{self._routes}/unload_lora_adapter", body)
