"""The work behind the `pytest-trtllm` subcommands, with one module or package for each."""
