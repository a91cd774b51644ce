"""Which build of vLLM ./run vllm installs. pip itself is not run."""

import importlib

from tests.support import models


def test_the_build_follows_the_machine_and_is_installed_once(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(models.ROOT / "scripts")
    script, installed = importlib.import_module("install_vllm"), []
    monkeypatch.setattr(script.venv, "create", lambda *_, **__: None)
    for name in ("install", "install_cpu_build"):
        monkeypatch.setattr(script, name, lambda _, *requirements: installed.append(requirements))
    for has_gpu in (True, True, False):
        monkeypatch.setattr(script, "has_gpu", lambda answer=has_gpu: answer)
        script.main(tmp_path)
    assert installed == [script.CUDA_BUILD, script.CPU_BUILD]
