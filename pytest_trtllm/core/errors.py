"""Everything that we raise on purpose. Each message names the cause and the next step."""

from __future__ import annotations

from typing import ClassVar


class TrtllmError(Exception):
    """Shown to users without a traceback, under the name in `status`."""

    status: ClassVar[str] = "error"


class ConfigError(TrtllmError, ValueError):
    """A file, flag or argument is wrong."""

    status = "config error"


class Unsupported(TrtllmError):
    """The backend cannot honour an option or a request."""

    status = "unsupported"


class Unavailable(TrtllmError):
    """This machine lacks what the test needs: a skip, or an error in a strict run."""

    status = "unavailable"


class EngineError(TrtllmError):
    """The engine crashed, hung, ran out of memory or broke its contract."""

    status = "engine error"


class MissingReference(TrtllmError):
    status = "missing reference"


class StaleReference(TrtllmError):
    status = "stale reference"


class Inconclusive(TrtllmError):
    status = "inconclusive"


class Regression(TrtllmError, AssertionError):
    status = "regression"
