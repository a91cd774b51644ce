"""A verdict's data comes from a user's file, so it may hold anything."""

from hypothesis import given
from hypothesis import strategies as st

from pytest_trtllm.core.verdict import Result
from pytest_trtllm.report.page import page

from .samples import run_of

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
ANYTHING = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=4), max_leaves=8)
NUMBERS = st.floats() | st.integers(-3, 3)
STEP = st.tuples(NUMBERS, st.just("decode"), st.text(max_size=2), SCALARS, NUMBERS, NUMBERS)
OBJECTS = st.fixed_dictionaries(
    {}, optional=dict.fromkeys(("name", "expected", "similarity"), ANYTHING)
)
DATA = {
    "positions": st.lists(st.tuples(NUMBERS, NUMBERS, NUMBERS)),
    "texts": st.lists(st.fixed_dictionaries({"steps": st.lists(STEP) | ANYTHING})),
    "samples": st.lists(OBJECTS),
    **dict.fromkeys(("before", "after", "names"), st.lists(NUMBERS)),
}


@given(st.fixed_dictionaries({key: kind | ANYTHING for key, kind in DATA.items()}), ANYTHING)
def test_damaged_data_loses_only_its_drawing(data, other):
    provenance = dict.fromkeys(("versions", "options", "settings", "precision"), other)
    result = Result(status="regression", summary="the verdict", data=data, provenance=provenance)
    assert "the verdict" in page(run_of(result))
