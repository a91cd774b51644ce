"""What results.json holds when a process is killed at an awkward moment."""

from .node import until


def test_an_xdist_worker_that_dies_in_a_fixture_leaves_a_result(make_node):
    node = make_node()
    node.job("fatal", body="pass", fixtures="llm, fatal")
    node.job("healthy")
    fixture = "import os, pytest\n@pytest.fixture\ndef fatal(): os._exit(1)\n"
    (node.folder / "conftest.py").write_text(fixture)
    run = node.pytest("-n", "1")
    assert run.statuses == {"fatal": "engine error", "healthy": "passed"}, run


def test_results_in_quick_succession_are_saved_before_a_long_test_ends(make_node):
    node = make_node()
    for number in range(5):
        node.job(f"quick{number}", engine="shared")
    node.job("stuck", "hang", engine="shared")
    run = node.start()
    assert until(lambda: len(node.diary("generate")) == 6), run
    assert until(lambda: len(run.results) == 5, 20), run.statuses
