import json

import pytest


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    """Write bytes, text or JSON into a new folder, so that each call may reuse a name."""
    root = tmp_path_factory.mktemp("files")
    count = iter(range(10**9))

    def written(name, content, beside=None):
        path = (beside or root / str(next(count))) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, bytes | str):
            content = json.dumps(content)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return written
