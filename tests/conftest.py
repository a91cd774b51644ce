import gc
from pathlib import Path

import pytest
from hypothesis import settings

from pytest_trtllm.backends.tokenizer import Tokenizer

from . import warm
from .support import models
from .support.inline import InlineProject, keeping_libraries
from .support.no_skips import NoSkips
from .support.project import Project

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# As in a worker: collections while torch and transformers are imported take seconds.
gc.set_threshold(200_000)
# The fixtures that give a model, or a node that runs workers.
_SLOW = {"pythia", "smollm", "t5", "tiny", "pupil", "make_node"}


def pytest_addoption(parser, pluginmanager):
    pluginmanager.import_plugin("pytester")
    parser.addoption("--no-skips", action="store_true", help="fail the tests that would skip")


def pytest_configure(config):
    if config.getoption("no_skips", False):
        config.pluginmanager.register(NoSkips())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _SLOW & set(getattr(item, "fixturenames", ())):
            item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def _tokenizers_once():
    """Loading one takes a third of the time of a check on pythia-14m in this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tokenizer, "__init__", models.load_tokenizer)
        yield


@pytest.fixture(scope="session", autouse=True)
def _own_places(tmp_path_factory):
    """Keeps our runs out of the developer's own cache, models and GPU queue."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRTLLM_TEST_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TRTLLM_TEST_LEASES", str(tmp_path_factory.mktemp("leases")))
        # Each of the many checks that fail on purpose would load the oracle to name its fault.
        patch.setenv("TRTLLM_TEST_SEARCH_TIMEOUT", "0")
        patch.delenv("LLM_MODELS_ROOT", raising=False)
        with warm.serving():
            yield


@pytest.fixture
def cold(monkeypatch):
    """Workers start as users' do, and not from the warm server: see tests/warm."""
    monkeypatch.setenv(warm.VARIABLE, "0")


@pytest.fixture(scope="session")
def shared():
    """Real datasets and users' files, which lie beside the checkout and are not ours to ship."""
    folder = models.ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("needs the folder ../shared beside the checkout")
    return folder


@pytest.fixture(scope="session")
def pythia() -> Path:
    return models.folder(models.PYTHIA)


@pytest.fixture(scope="session")
def smollm() -> Path:
    return models.folder(models.SMOLLM)


@pytest.fixture(scope="session")
def t5() -> Path:
    return models.folder(models.T5)


@pytest.fixture
def project(tmp_path) -> Project:
    return Project(tmp_path)


@pytest.fixture
def inline(request, tmp_path_factory):
    with keeping_libraries(tmp_path_factory.getbasetemp()):
        yield InlineProject(request.getfixturevalue("pytester"), tmp_path_factory.mktemp("site"))
