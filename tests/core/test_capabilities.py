import ast
import subprocess
import sys

import pytest

from pytest_trtllm.core.capabilities import BUILT_IN, Capabilities
from pytest_trtllm.core.frozen import thaw
from pytest_trtllm.core.spec import LLMSpec
from tests.support.models import ROOT

NAMES = set(BUILT_IN) - {"auto"}
PACKAGE = ROOT / "pytest_trtllm"


def name_tests(source):
    """The comparisons with a backend's name, or with a constant that holds one."""
    # This names the package, not the backend.
    source = source.replace('version("transformers")', "version()")
    tree, constants = ast.parse(source), set()

    def names_one(node):
        return any(
            (isinstance(part, ast.Constant) and part.value in NAMES)
            or (isinstance(part, ast.Name) and (part.id in constants or part.id[-8:] == "_BACKEND"))
            for part in ast.walk(node)
        )

    for node in tree.body:
        if isinstance(node, ast.Assign) and names_one(node.value):
            constants |= set(map(ast.unparse, node.targets))
    tests = [node for node in ast.walk(tree) if isinstance(node, ast.Compare | ast.MatchValue)]
    # One of the oracles is called "transformers" too.
    return [text for text in map(ast.unparse, filter(names_one, tests)) if "oracle" not in text]


def test_nothing_outside_the_backends_tests_a_backends_name():
    # The table of backends itself, and a reader of another tool's `backend` key.
    exempt = ("backends/", "core/backend_registry.py", "core/capabilities.py", "formats/optimum.py")
    paths = [str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py")]
    found = {
        path: name_tests((PACKAGE / path).read_text(encoding="utf-8"))
        for path in paths
        if not path.startswith(exempt)
    }
    assert "pool/pool.py" in found
    assert {path: tests for path, tests in found.items() if tests} == {}


@pytest.mark.parametrize(
    "source",
    [
        "spec.backend == 'openai'",
        "name not in ('auto', 'transformers')",
        "_OURS = 'tensorrt-llm'\nspec.backend != _OURS",
        "spec.backend == SERVER_BACKEND",
        "match spec.backend:\n case 'openai': pass",
    ],
)
def test_such_a_test_is_found(source):
    assert name_tests(source)


def test_capabilities_are_read_without_an_engine():
    code = (
        "import sys; from pytest_trtllm.core import capabilities as c\n"
        "assert all(c.capabilities_of(name) is not c.Capabilities for name in c.BUILT_IN)\n"
        "assert not {'torch', 'transformers', 'tensorrt_llm', 'httpx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


ON, OFF = ({"kv_cache_config": {"enable_block_reuse": state}} for state in (True, False))
SMALL = {"kv_cache_config": {"max_tokens": 64}}


@pytest.mark.parametrize(
    ("backend", "expected"),
    [
        ("tensorrt-llm", [{}, OFF, SMALL, {"guided_decoding_backend": "xgrammar"}]),
        ("transformers", [ON, {}, SMALL, {}]),
        ("auto", [ON, OFF, SMALL, {}]),
        ("openai", [{}] * 4),
        ("another-package", [{}] * 4),
    ],
)
def test_each_backend_meets_needs_with_its_own_options(backend, expected):
    can = Capabilities.of(LLMSpec("model", backend=backend))
    met = [
        can.with_prefix_reuse(),
        can.without_prefix_reuse(),
        can.with_cache_tokens(64),
        can.with_guided_decoding(),
    ]
    assert [thaw(spec.options) for spec in met] == expected
