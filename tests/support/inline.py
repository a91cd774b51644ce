"""A user's project, run by pytester in this process. With the backend `fake` it needs no model.

A run under xdist gets a process of its own.
"""

import io
import json
import os
import shutil
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
from _pytest import pytester as pytester_module

from pytest_trtllm import cli

from .. import warm
from .project import Outcome, Project

_SHAPE = {
    "model_type": "llama",
    "num_hidden_layers": 8,
    "hidden_size": 64,
    "num_attention_heads": 8,
    "vocab_size": 256,
    "torch_dtype": "float32",
}


@contextmanager
def keeping_libraries(projects):
    """pytester forgets all that a run imported, and numpy and its like load only once a process."""
    snapshot = pytester_module.SysModulesSnapshot

    def lasts(name):
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        return not str(file).startswith(str(projects))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pytester_module, "SysModulesSnapshot", lambda preserve: snapshot(lasts))
        yield


class InlineProject(Project):
    def __init__(self, pytester, site):
        super().__init__(pytester.path)
        self.pytester = pytester
        self.site = site
        # Workers find the backend by an entry point, as they would anyone's.
        about = site / "fake-1.dist-info"
        about.mkdir()
        (about / "METADATA").write_text("Metadata-Version: 2.1\nName: fake\nVersion: 1\n")
        (about / "entry_points.txt").write_text(
            "[pytest_trtllm.backends]\nfake = fake_backend:Fake"
        )
        shutil.copy(Path(__file__).with_name("fake_backend.py"), site)

    def model(self, name, word):
        self.write(f"{name}/config.json", json.dumps(_SHAPE))
        self.write(f"{name}/pytorch_model.bin", word)

    def environment(self, **changes):
        paths = os.pathsep.join(filter(None, (str(self.site), os.environ.get("PYTHONPATH"))))
        ours = {"PYTHONPATH": paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
        ours[warm.VARIABLE] = warm.without_torch()
        ours["PYTEST_ADDOPTS"] = "-p xdist.plugin -p pytest_trtllm.plugin"
        return super().environment(**ours | changes)

    def pytest(self, *arguments, **environment):
        if "-n" in arguments:
            return super().pytest(*arguments, **environment)

        def run():
            words = ("--trtllm-report=report", *map(str, arguments))
            return self.pytester.inline_run(*words).ret

        return self._inline(run, environment)

    def command(self, *arguments, **environment):
        def run():
            try:
                return cli.main(list(map(str, arguments)))
            except SystemExit as stop:
                return stop.code

        return self._inline(run, environment)

    def _inline(self, run, environment):
        report, text = self.folder / "report" / "results.json", io.StringIO()
        report.unlink(missing_ok=True)
        with pytest.MonkeyPatch.context() as patch, redirect_stdout(text), redirect_stderr(text):
            # A command may set it.
            patch.setenv("HF_HUB_OFFLINE", "1")
            patch.setattr(sys, "path", [str(self.site), *sys.path])
            patch.delenv("PYTEST_XDIST_WORKER", raising=False)
            for name, value in self.environment(**environment).items():
                patch.setenv(name, value)
            code = run()
        stored = json.loads(report.read_text()) if report.exists() else {"results": []}
        return Outcome(int(code), text.getvalue(), stored)
