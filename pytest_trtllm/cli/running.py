"""The `run` command. It is apart from the others so that it does not wait for their imports."""

from __future__ import annotations

from argparse import ArgumentParser
from collections.abc import Sequence

from ..plugin import driver, options


def run(parser: ArgumentParser, arguments: Sequence[str]) -> int:
    """Test the models of a config file, or the one that --trtllm-model names.

    pytest's own flags work too, such as -k, -m and -n. `pytest --help` lists them.
    """
    if {"-h", "--help"} & set(arguments):
        _print_help(parser)
        return 0
    return driver.run([driver.BUNDLED, *arguments])


def _print_help(parser: ArgumentParser) -> None:
    """Print our flags alone, because pytest's own help puts hundreds of lines before them."""
    parser.usage = "%(prog)s (--trtllm-config FILE | --trtllm-model MODEL) [FLAG ...]"
    for name, option in options.OPTIONS.items():
        if option.metavar:
            parser.add_argument(options.flag(name), metavar=option.metavar, help=option.help)
        else:
            parser.add_argument(options.flag(name), action="store_true", help=option.help)
    parser.print_help()
