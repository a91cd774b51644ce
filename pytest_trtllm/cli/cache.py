"""`pytest-trtllm cache`."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

from ..core import validation as check
from ..core.errors import ConfigError
from ..plugin import driver
from ..report.sizes import size_text
from ..store.engines import EngineCache
from . import parser_of


def main(arguments: Sequence[str]) -> int:
    parser = parser_of(
        "cache",
        "List the built engines, least recently used first. Takes --trtllm-cache and "
        "--trtllm-cache-size, and reads the project's settings.",
    )
    parser.add_argument(
        "--prune", action="store_true", help="remove unused engines down to the cache's size"
    )
    parser.add_argument("--keep", type=float, metavar="GIB", help="prune to this size instead")
    own, rest = parser.parse_known_args(arguments)
    check.number("--keep", own.keep, 0, optional=True)
    if own.keep is not None and not own.prune:
        raise ConfigError("--keep is the size to prune to; add --prune")
    settings = driver.with_settings(rest, lambda state: state.settings)
    cache = EngineCache(settings.cache, settings.cache_size)
    if own.prune:
        for entry in cache.prune(cache.cap if own.keep is None else int(own.keep * 2**30)):
            print(f"removed {entry.folder.name} ({size_text(entry.size)})")
    entries = cache.entries()
    if entries:
        print(f"{'size':>10}  {'last used':16}  in use  engine")
    for entry in entries:
        used = datetime.fromtimestamp(entry.last_used)
        busy = "yes" if cache.in_use(entry) else "no"
        print(f"{size_text(entry.size):>10}  {used:%Y-%m-%d %H:%M}  {busy:6}  {entry.folder.name}")
    total = size_text(sum(entry.size for entry in entries))
    print(f"{len(entries)} engines, {total} of {size_text(cache.cap)}, in {cache.folder}")
    return 0
