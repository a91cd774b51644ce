"""A tiny model with a sliding window and seeded random weights, which runs in milliseconds."""

import json

from .. import models

SOURCE = models.ROOT / "suites" / "models" / "tiny-mistral"
WINDOW = json.loads((SOURCE / "config.json").read_text())["sliding_window"]


def tiny_mistral(tmp_path_factory):
    """The weights are written once a session."""
    from pytest_trtllm.backends.transformers.synthetic import synthesize

    folder = tmp_path_factory.getbasetemp() / "windowed-mistral"
    if not folder.exists():
        folder.mkdir()
        synthesize(str(SOURCE), None, False, str(folder))
    return folder
