"""The package as a stranger gets it, outside the checkout.

Each venv borrows the dependencies of this one. `./run wheel` installs those anew too.
"""

import json
import os
import site
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement

from tests.support.models import ROOT

CLEAN = os.environ.get("TRTLLM_INSTALL") == "clean"
ONE_TEST = ["--trtllm-only=test_drift[pythia-14m-float32]"]


def call(*command, cwd=None, **changes):
    environment = {
        n: v for n, v in os.environ.items() if not n.startswith(("PYTEST", "PYTHONPATH"))
    }
    done = subprocess.run(
        command, cwd=cwd, env=environment | changes, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture
def git_url():
    if not (ROOT / ".git").exists():
        pytest.skip("needs a clone, not an archive")
    return f"git+{ROOT.as_uri()}"


def installed(folder, source):
    venv.create(folder, with_pip=CLEAN)
    python = folder / "bin/python"
    if CLEAN:
        call(python, ROOT / "scripts/install.py", source)
    else:
        call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source)
        [packages] = folder.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    place = call(python, "-c", "import pytest_trtllm; print(pytest_trtllm.__file__)", cwd=folder)
    assert place.startswith(str(folder))
    return folder / "bin/pytest-trtllm"


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_the_bundled_suites_pass_offline_with_a_read_only_root(request, tmp_path, pythia, source):
    command = installed(tmp_path / "venv", request.getfixturevalue(source))
    root, work = tmp_path / "models", tmp_path / "work"
    work.mkdir()
    root.mkdir()
    (root / "pythia-14m").symlink_to(pythia)
    root.chmod(0o555)
    stamps = [path.stat().st_mtime_ns for path in (root, pythia)]
    offline = {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path / "hub"),
        "LLM_MODELS_ROOT": str(root),
    }
    call(command, "run", *ONE_TEST, "--trtllm-report=report", cwd=work, **offline)
    [result] = json.loads((work / "report/results.json").read_text())["results"]
    assert result["status"] == "passed"
    # Root may write anywhere, so look.
    assert [path.stat().st_mtime_ns for path in (root, pythia)] == stamps
    assert "<style>" in (work / "report/report.html").read_text(encoding="utf-8")
    if CLEAN and source == "wheel":
        call(command, "run", cwd=work)


def test_the_wheel_has_the_licence_and_all_that_is_bundled(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    found = (path for top in ("suites", "references") for path in (ROOT / top).rglob("*.*"))
    kept = (path for path in found if path.suffix != ".pyc" and ".locks" not in path.parts)
    assert {f"pytest_trtllm/{path.relative_to(ROOT)}" for path in kept} <= names
    templates = (ROOT / "pytest_trtllm/report/templates").iterdir()
    assert {str(path.relative_to(ROOT)) for path in templates} <= names
    assert any(name.endswith("/LICENSE") for name in names)


def test_no_dependency_is_capped():
    """A cap would make pip replace what a TensorRT-LLM container brings."""
    bounds = [bound for text in requires("pytest-trtllm") for bound in Requirement(text).specifier]
    assert {bound.operator for bound in bounds} == {">="}
