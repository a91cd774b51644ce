"""The errors that pytest-trtllm raises on purpose. Each message gives the cause and the
next step.
"""

from __future__ import annotations

from typing import ClassVar


class TrtllmError(Exception):
    """The base of our errors, which users see without a traceback. Reports label each with its
    `status`.
    """

    status: ClassVar[str] = "error"


class ConfigError(TrtllmError, ValueError):
    """A file, flag or argument is wrong."""

    status = "config error"


class Unsupported(TrtllmError):
    """The backend cannot honour an option or a request."""

    status = "unsupported"


class Unavailable(TrtllmError):
    """This machine lacks what the test needs. The test is skipped, or is an error in a
    strict run.
    """

    status = "unavailable"


class EngineError(TrtllmError):
    """The engine crashed, hung, ran out of memory or broke its contract."""

    status = "engine error"


class MissingReference(TrtllmError):
    """No reference is stored for the model and task, so there is nothing to compare the engine
    with.
    """

    status = "missing reference"


class StaleReference(TrtllmError):
    """A stored reference does not match today's model or inputs, or cannot be used, so it needs
    recording again.
    """

    status = "stale reference"


class Inconclusive(TrtllmError):
    """A check found no regression, but its evidence was too weak to rule one out."""

    status = "inconclusive"


class Regression(TrtllmError, AssertionError):
    """A check found that the engine's accuracy has regressed. pytest reports it as a failure."""

    status = "regression"
