import pytest


@pytest.fixture
def project(inline):
    return inline
