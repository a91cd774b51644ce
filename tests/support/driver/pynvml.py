"""The installed pynvml, on a driver that has the GPUs in PRETEND_GPUS: see ../gpus.py."""

import json
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

_spec = PathFinder.find_spec("pynvml", [p for p in sys.path if Path(p) != Path(__file__).parent])
nvml = sys.modules["pynvml"] = module_from_spec(_spec)
_spec.loader.exec_module(nvml)


class Driver:
    """The functions of libnvidia-ml. A handle is a device's place in `devices`, from 1."""

    def __init__(self):
        self.devices = []

    def __getattr__(self, name):
        answer = getattr(type(self), name.removeprefix("nvml").removesuffix("_v2"))
        return lambda *given: answer(self, *(getattr(x, "_obj", x) for x in given)) or 0

    def _fact(self, handle, key):
        found = self.devices[nvml.cast(handle, nvml.c_void_p).value - 1].get(key, "NOT_SUPPORTED")
        if isinstance(found, str) and hasattr(nvml, f"NVML_ERROR_{found}"):
            raise nvml.NVMLError(getattr(nvml, f"NVML_ERROR_{found}"))
        return found

    def _hand_out(self, device, handle):
        if isinstance(device, str):
            return getattr(nvml, f"NVML_ERROR_{device}")
        self.devices.append(device)
        nvml.c_void_p.from_buffer(handle).value = len(self.devices)
        return 0

    def InitWithFlags(self, flags):
        self.boards = json.loads(os.environ["PRETEND_GPUS"])
        return isinstance(self.boards, str) and self._hand_out(self.boards, None)

    def Shutdown(self):
        pass

    def SystemGetDriverVersion(self, text, size):
        text.value = b"580.1"

    def DeviceGetCount(self, count):
        count.value = len(self.boards)

    def DeviceGetHandleByIndex(self, index, handle):
        return self._hand_out(self.boards[index.value], handle)

    def DeviceGetName(self, device, text, size):
        text.value = self._fact(device, "name").encode()

    def DeviceGetUUID(self, device, text, size):
        text.value = self._fact(device, "uuid").encode()

    def DeviceGetMemoryInfo(self, device, memory):
        memory.total = self._fact(device, "mib") << 20

    def DeviceGetCudaComputeCapability(self, device, major, minor):
        major.value, minor.value = divmod(self._fact(device, "sm"), 10)

    def DeviceGetMaxMigDeviceCount(self, device, count):
        count.value = len(self._fact(device, "slices"))

    def DeviceGetMigDeviceHandleByIndex(self, device, index, handle):
        return self._hand_out(self._fact(device, "slices")[index.value], handle)


nvml.nvmlLib = Driver()
