import gc
import random
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from pytest_trtllm.backends.tokenizer import Tokenizer

from . import warm
from .support import models
from .support.inline import InlineProject, keeping_libraries
from .support.no_skips import NoSkips
from .support.project import Project

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=60,
    database=None,
    # Both go by the clock, so a busy machine would fail them.
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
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
    # The exports take minutes to make. With their tests together at the start, one xdist worker
    # makes them, and no other waits for it.
    with_exports = {item.path for item in items if "exported" in getattr(item, "fixturenames", ())}
    items.sort(key=lambda item: item.path not in with_exports)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Seed the global generators, so that a test draws the same whichever tests ran before it."""
    random.seed(0)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(0)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(0)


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


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Hide from the garbage collector what earlier modules left alive, such as torch itself.

    Each run of pytest inside this process ends with ten collections, which took two seconds.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture
def cold(monkeypatch):
    """Processes start as users' do, and not from a warm server: see tests/warm."""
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
