"""The `run` command. It is apart from the others so that it does not wait for their imports."""

from __future__ import annotations

from argparse import ArgumentParser
from collections.abc import Sequence

from ..plugin import driver


def run(_: ArgumentParser, arguments: Sequence[str]) -> int:
    """Run the bundled suites with pytest's arguments, and return pytest's exit status."""
    return driver.run([driver.BUNDLED, *arguments])
