"""Runs the `pytest-trtllm` command as `python -m pytest_trtllm.cli`."""

import sys

from . import main

sys.exit(main())
