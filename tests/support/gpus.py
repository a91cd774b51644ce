"""Pretend GPUs. Where a device or a value should be, a name such as "NOT_FOUND" is NVML's error."""

import json
import os
import sys
from pathlib import Path

DRIVER = Path(__file__).with_name("driver")
H100 = {"name": "NVIDIA H100 80GB HBM3", "mib": 81559, "sm": 90}


def uuid(index):
    return f"GPU-{index:x}faf0136-7870-5767-10be-a0827a158829"


def environment(boards, python_path=None):
    """The variables with which a new process sees these."""
    if not isinstance(boards, str):
        boards = [b if isinstance(b, str) else {"uuid": uuid(n), **b} for n, b in enumerate(boards)]
    paths = filter(None, (str(DRIVER), python_path or os.environ.get("PYTHONPATH")))
    return {"PRETEND_GPUS": json.dumps(boards), "PYTHONPATH": os.pathsep.join(paths)}


def install(monkeypatch, boards):
    """For this process too."""
    for name, value in environment(boards).items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(DRIVER)
    # Set first, so that the module is put back or removed whether or not there was one.
    monkeypatch.setitem(sys.modules, "pynvml", None)
    del sys.modules["pynvml"]
