from tests.support.models import ROOT


def test_ci_fails_where_a_program_or_a_package_is_missing(project):
    project.write("conftest.py", "from tests.conftest import pytest_addoption, pytest_configure")
    project.write("test_package.py", "import pytest\npytest.importorskip('no_such_package')")
    project.write(
        "test_program.py",
        """
        import pytest
        from tests.support.llama_cpp import server_command

        @pytest.fixture
        def server():
            return server_command()

        def test_in_a_fixture(server): pass
        def test_in_the_body(): server_command()
        def test_that_cannot_apply(): pytest.skip("this server has a decoder-only model")
        """,
    )
    command = ("-m", "pytest", "--continue-on-collection-errors")
    outcome = project.python(*command, "--no-skips", PYTHONPATH=ROOT, PATH="")
    assert outcome.code == 1
    assert "1 failed, 1 skipped, 2 errors" in outcome.text
    assert "forbids this skip: llama-server is not on PATH" in outcome.text
    assert "4 skipped" in project.python(*command, PYTHONPATH=ROOT, PATH="").text
