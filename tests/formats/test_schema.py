import pytest
from pydantic import PositiveInt

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.formats.schema import ClosedSchema, OpenSchema, validated


class Layout(ClosedSchema):
    tp: PositiveInt


class Rows(OpenSchema):
    rows: list[Layout]


def test_other_keys_of_an_open_mapping_are_passed_over():
    assert validated(Rows, {"rows": [{"tp": 2}], "theirs": 1}).rows[0].tp == 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tp": "2"}, "^rows.0.tp is '2'; it should be a valid integer$"),
        ({"tp": True}, "rows.0.tp is True"),
        ({"tp": 0}, "rows.0.tp is 0; it should be greater than 0"),
        ({}, "rows.0.tp is missing"),
        ({"ttp": 2}, "^rows.0: unknown key 'ttp'. Did you mean 'tp'"),
        (None, "rows.0 is None; it should be a mapping"),
    ],
)
def test_a_fault_is_named_with_its_key_and_value(row, message):
    with pytest.raises(ConfigError, match=message):
        validated(Rows, {"rows": [row]})
