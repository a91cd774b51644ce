"""Write openings of CNN/DailyMail sentences to a file: python -m benchmarks.audit.prompts FILE"""

import argparse
import json
import sys
from pathlib import Path

from pytest_trtllm.core.settings import Settings
from pytest_trtllm.store.datasets import Datasets

from ..direction.alarms import openings


def main():
    """Write the prompts from which each run draws its own."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--datasets", type=Path, help="as --trtllm-datasets (default: the hub)")
    options = parser.parse_args()
    datasets = Datasets(Settings(datasets=options.datasets), sys.stderr)
    options.file.write_text(json.dumps(openings(datasets)))


if __name__ == "__main__":
    main()
