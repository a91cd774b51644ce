"""When ./run sglang installs SGLang. pip itself is not run."""

import importlib

import pytest

from tests.support import models


def test_it_is_installed_only_where_it_can_run(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(models.ROOT / "scripts")
    script, installed = importlib.import_module("install_sglang"), []
    monkeypatch.setattr(script.venv, "create", lambda *_, **__: None)
    monkeypatch.setattr(script, "install", lambda *arguments: installed.append(arguments))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match="needs an NVIDIA GPU"):
        script.main(tmp_path)
    monkeypatch.setattr(script, "has_gpu", lambda: True)
    with pytest.raises(SystemExit, match="put nvcc"):
        script.main(tmp_path)
    (tmp_path / "nvcc").touch(mode=0o755)
    script.main(tmp_path)
    assert installed == [(tmp_path, script.RELEASE)]
