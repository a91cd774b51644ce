import functools

import pytest

from pytest_trtllm.tasks import suites
from tests.support.bench import Bench

from . import pupil as lessons


@pytest.fixture(scope="session")
def easy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    lessons.write_datasets(folder)
    return folder


@pytest.fixture(scope="session")
def pupil(tmp_path_factory, easy):
    folder = tmp_path_factory.mktemp("models") / "pupil"
    lessons.train(folder, easy)
    return folder


@pytest.fixture(scope="session")
def exam(pupil, easy):
    """The pupil's bench for a suite, with its reference recorded in every precision."""

    @functools.cache
    def bench(suite):
        (task,) = suites.tasks(suite, lessons.SETTINGS[suite], easy)
        return Bench(pupil, task, datasets=easy, dtypes=("float32", "float16", "bfloat16"))

    return bench
