"""Recordings of `drift` on checkpoints whose weights CI does not have: exports and a mixture.

Each has a folder with its reference and the server's replies, and an export's has its config files.
"""

import shutil
from pathlib import Path

from tests.support import vllm

from .servers import HERE

RECIPES = [
    "modelopt-fp8",
    "llmcompressor-int8-smoothquant",
    "llmcompressor-int4",
    "llmcompressor-nvfp4",
]
MIXTURE = "granite-moe"
GRANITE = {
    "model": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "revision": "0da7a48b0276d500ce5922fd2b33944091fc6c09",
}
FOLDER = HERE / "checkpoints"
_CONFIG_FILES = "config.json", "hf_quant_config.json"


def record(name, run, url, *flags, **keys):
    """If replies are being recorded, run `drift` on the server and fill the folder `name`.

    `flags` and `keys` are passed on to `run`.
    """
    if not vllm.IS_RECORDING:
        return
    (folder := FOLDER / name).mkdir(parents=True, exist_ok=True)
    with vllm.recorded(folder / "replies.jsonl.gz", url) as front_url:
        run(front_url, ["drift"], *flags, **keys)
    pattern = "short-dequantised.*" if "checkpoint" in keys else "short.*"
    [reference] = (path for path in run.new_references() if path.match(pattern))
    shutil.copyfile(reference, folder / "reference.json")
    if "checkpoint" in keys:
        for path in (Path(keys["checkpoint"], file) for file in _CONFIG_FILES):
            if path.exists():
                shutil.copyfile(path, folder / path.name)
