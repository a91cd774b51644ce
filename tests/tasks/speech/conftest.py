import pytest

from pytest_trtllm import Drift
from tests.support.bench import Bench
from tests.support.speech import write_model


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="session")
def bench(whisper):
    return Bench(whisper, Drift.short(max_new_tokens=18).on_clips(), dtypes=("float32", "bfloat16"))
