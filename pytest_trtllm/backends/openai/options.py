"""The options that a spec may give the `openai` backend."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...core import validation as check
from ...core.errors import ConfigError, Unsupported
from ...core.frozen import changed_fields
from ...core.spec import LLMSpec, section
from ...core.validation import Checked, Count, Positive


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Checked):
    """A server spec's `options`, which configure our client and not the server.

    Attributes:
        served_model: The model's name on the server. None means the only one that it lists.
        concurrency: The most requests in flight. None means the server's batch size, if known.
        timeout: The seconds allowed for each request.
        startup_timeout: The seconds allowed for a server that we start to become ready.
        api_key_env: The environment variable with the API key, if not TRTLLM_TEST_API_KEY.
        kv_cache_config: Only for declaring `tokens_per_block`, under the same name as for other
            backends.
    """

    served_model: str | None = None
    concurrency: Count | None = None
    timeout: Positive = 600
    startup_timeout: Positive = 1800
    api_key_env: Any = None
    kv_cache_config: Mapping[str, Count | None] | None = None

    @classmethod
    def of(cls, spec: LLMSpec) -> ServerOptions:
        """Validate a spec for the `openai` backend, and return its parsed options.

        The spec needs exactly one of `url` and `server`, and nothing that a server cannot honour.
        """
        if bool(spec.url) == bool(spec.server):
            raise ConfigError(
                "the openai backend needs either url (--trtllm-url) or server, a command that "
                "starts one; give exactly one"
            )
        if refused := sorted(changed_fields(spec).keys() & {"no_weights", "max_beam_width"}):
            raise Unsupported(
                f"the openai backend cannot honour {', '.join(refused)}; leave it out, or use "
                "another backend"
            )
        cache = section(spec, "kv_cache_config")
        try:
            check.known_keys(spec.options, cls.__dataclass_fields__, "option")
            check.known_keys(cache, ["tokens_per_block"], "key of kv_cache_config")
        except ConfigError as error:
            raise ConfigError(f"{error}. An engine's options go in its server's command") from None
        return cls(**spec.options)

    def api_key(self) -> str:
        """Return the API key from the environment, or an empty string if none is configured.

        Errors quote neither the key nor the variable's name, which may be a key by mistake.
        """
        key = os.environ.get(str(self.api_key_env or "TRTLLM_TEST_API_KEY"), "").strip()
        if self.api_key_env and not key:
            raise ConfigError("the environment variable that api_key_env names is empty; set it")
        if not re.fullmatch(r"[!-~]*", key):
            raise ConfigError("the API key has a space or a character beyond ASCII; set it again")
        return key
