"""The fixtures of the tests on vLLM's CUDA build."""

import contextlib
import shutil

import pytest

from tests.support import vllm

from ..runs import Runs
from .servers import HERE, IS_LIVE

# These need the oracle or have too many replies to keep, so they exist only where the build does.
collect_ignore = [] if IS_LIVE else ["test_live.py"]
# With the build, references are recorded as they are needed, on the GPU that the servers share.
_LIVE_FLAGS = ["--trtllm-record", "--trtllm-search-timeout=300", "--trtllm-oracle-memory=4"]


@pytest.fixture
def run(project):
    """Return the function that runs suites on a server, and gives the results by task."""
    return Runs(project, *(_LIVE_FLAGS if IS_LIVE else ()))


@pytest.fixture
def replayed(run):
    """Return a context for the runs that CI repeats, from a server's replies of a given name.

    A test has these runs first, as all the references that exist by their end are stored.
    """

    @contextlib.contextmanager
    def replayed(name, url):
        with vllm.recorded(HERE / "replies" / f"{name}.jsonl.gz", url) as front_url:
            yield front_url
        if IS_LIVE and vllm.IS_RECORDING:
            for path in run.new_references():
                shutil.copyfile(path, vllm.REFERENCES / path.relative_to(run.references))

    return replayed
