"""Each stored benchmark row says what it was made with."""

import json

from benchmarks.provenance import KEY
from tests.support.models import ROOT


def test_each_stored_row_has_its_commit_versions_and_hardware():
    paths = sorted((ROOT / "benchmarks").rglob("*.jsonl"))
    assert paths
    for path in paths:
        for number, line in enumerate(path.read_text().splitlines(), 1):
            origin = json.loads(line).get(KEY)
            assert isinstance(origin, dict), f"{path}:{number}"
            assert {"commit", "versions", "hardware"} <= {key for key in origin if origin[key]}
