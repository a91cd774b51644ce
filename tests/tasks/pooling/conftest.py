import pytest

from tests.support.encoders import PoolingBench, write_model


@pytest.fixture(scope="session")
def benches(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    return {kind: PoolingBench(write_model(root / kind, kind)) for kind in ("embedding", "rerank")}
