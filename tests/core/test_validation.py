"""Values are checked against every member of a union."""

from collections.abc import Sequence

import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.validation import Count, checked

KIND = Count | str | Sequence[str] | None


@pytest.mark.parametrize(
    ("value", "kept"), [(3, 3), ("all", "all"), (["a", "b"], ("a", "b")), (None, None)]
)
def test_a_value_may_fit_any_member(value, kept):
    assert checked("samples", value, KIND) == kept


def test_none_may_come_first():
    assert checked("samples", 3, None | int) == 3


def test_none_is_refused_unless_it_is_a_member():
    with pytest.raises(ConfigError, match="samples is None"):
        checked("samples", None, int | str)


def test_a_refusal_names_every_member():
    with pytest.raises(ConfigError) as refusal:
        checked("samples", 0, KIND)
    assert str(refusal.value) == (
        "samples is 0; give a whole number of at least 1; or a non-empty string; "
        "or a list of strings"
    )
