"""The script that child processes start from.

`boot.py serve TICKET` runs a worker, and `boot.py keep ...` runs a worker's supervisor. It imports
the package from this file's location. So another interpreter or a container needs no installation
of it, and sees none of the other packages of the parent's environment.
"""

import importlib.util
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parent
# Python puts a script's folder on the path, where our modules would shadow those of an engine.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _HERE]

# This is outside the `__main__` guard, as an engine's ranks import this file and need the package.
if "pytest_trtllm" not in sys.modules:
    _spec = importlib.util.spec_from_file_location("pytest_trtllm", _HERE.parent / "__init__.py")
    if _spec and _spec.loader:
        sys.modules["pytest_trtllm"] = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules["pytest_trtllm"])

if __name__ == "__main__":
    _role = {"serve": "server", "keep": "supervisor"}[sys.argv[1]]
    importlib.import_module(f"pytest_trtllm.worker.{_role}").main(sys.argv[2:])
