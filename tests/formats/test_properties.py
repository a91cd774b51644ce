"""What is written comes back, and nothing that can be written gives any error but ConfigError."""

import csv
import io
import json
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.frozen import changed_fields, thaw
from pytest_trtllm.core.spec import LLMSpec
from pytest_trtllm.formats.checkpoints import with_checkpoint
from pytest_trtllm.formats.model_config import read_shape
from pytest_trtllm.formats.prompts import PromptRow, read_prompts
from pytest_trtllm.formats.specs import FIELDS, build_spec
from pytest_trtllm.formats.tables import read_table

from .test_checkpoints import SMALL, compressed, engine

pytestmark = pytest.mark.filterwarnings("ignore:.* is not used")

texts = st.text("ab北 ,;|\t\n\"'[{#", min_size=1, max_size=12).filter(str.strip)
rows = st.lists(
    st.builds(PromptRow, texts, st.none() | st.integers(1, 99_999), st.none() | texts),
    min_size=1,
    max_size=5,
)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
PIECES = [
    *",;|\t\n\r\"'[]{}:- \\&*!?#",
    *("prompt", "text", "input_ids", "keywords", '"prompt"', "sep=", "```", "1", "null", "é"),
    *("tp: ", "defaults: ", "backend: ", "!!int ", "<<: ", "\n  "),
]
noise = st.lists(st.sampled_from(PIECES), max_size=16).map("".join) | st.binary(max_size=12)
ODD = [None, True, 0, -1, 2, 1.5, float("inf"), "", "x", "auto", "~x", [], [1], [[]], {}, {"a": 1}]
OPTION_KEYS = [
    *("backend", "model", "model_path", "tp_size", "dtype", "kv_cache_dtype", "world_size"),
    *("use_cuda_graph", "cuda_graph_config", "cuda_graph_batch_sizes", "enable_overlap_scheduler"),
    *("kv_cache_config", "quant_config", "build_config", "max_seq_len", "llm_api_args"),
    *("defaults", "hydra", "use_fp8", "gpus_per_node", "model_kwargs", "processor", "name"),
    *("extended_runtime_perf_knob_config", "kv_cache_config.x", 1),
]
options = st.dictionaries(st.sampled_from(OPTION_KEYS), st.sampled_from(ODD), max_size=2)
options |= st.dictionaries(st.sampled_from(OPTION_KEYS), options, max_size=2)


@given(rows, st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]), encodings, st.booleans())
def test_csv_round_trip(write, rows, separator, ending, encoding, titled):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, lineterminator=ending)
    writer.writerows([["Our prompts"]] * titled + [["Prompt", "max_new_tokens", "EXPECTED"]])
    writer.writerows((row.prompt, row.max_new_tokens, row.expected) for row in rows)
    path = write("p.csv", buffer.getvalue().encode(encoding))
    assert read_prompts(path) == rows
    assert [row["prompt"] for _, row in read_table(path, ["prompt"])] == [
        row.prompt for row in rows
    ]


@given(rows, encodings, st.sampled_from(["p.json", "p.jsonl", "p.txt"]), st.booleans())
def test_json_round_trip(write, rows, encoding, name, as_array):
    lines = [json.dumps(row, ensure_ascii=False) for row in thaw(rows)]
    content = json.dumps(thaw(rows), indent=1) if as_array else "\r\n".join(lines)
    assert read_prompts(write(name, content.encode(encoding))) == rows


@given(noise)
def test_any_file_is_read_or_refused(write, content):
    for name in ("p.csv", "p.json", "p.txt"):
        path = write(name, content)
        for read in (read_prompts, partial(read_table, columns=["prompt"])):
            with suppress(ConfigError):
                assert read(path)
    with suppress(ConfigError):
        assert build_spec({"model": "m", "options": path}, path.parent).key


@given(options, st.sampled_from(["pytorch", "engine"]))
def test_any_options_are_refused_or_reach_a_fixed_point(write, options, flow):
    path = write("o.yaml", yaml.safe_dump(options, sort_keys=False))
    try:
        spec = build_spec({"model": "m", "flow": flow, "options": path}, path.parent)
    except ConfigError:
        return
    again = build_spec(thaw(changed_fields(spec)), path.parent)
    assert (again, again.key, hash(again)) == (spec, spec.key, hash(spec))


@pytest.mark.parametrize("name", sorted(FIELDS))
def test_any_value_in_a_row_is_taken_or_refused(name):
    for value in ODD:
        with suppress(ConfigError):
            spec = build_spec({"model": "m", name: value}, Path("/nowhere"))
            assert spec.label
            assert spec in {spec}


def damaged(value):
    """The value with each of its parts, in turn, left out or replaced by something odd."""
    for key, item in value.items() if isinstance(value, dict) else ():
        yield {name: kept for name, kept in value.items() if name != key}
        for other in (None, 0, "x", [1], {"a": []}, *damaged(item)):
            yield value | {key: other}


@pytest.mark.parametrize(
    "config",
    [
        engine(plugin_config={"context_fmha": True}),
        {
            "builder_config": {
                "precision": "float16",
                "quant_mode": 2,
                "tensor_parallel": 2,
                "max_input_len": 8,
                "max_output_len": 8,
            }
        },
        {"quantization_config": compressed(type="float", num_bits=8) | {"kv_cache_scheme": {}}},
        {
            "quantization_config": {
                "quant_algo": "FP8",
                "quantized_layers": {"a": {"quant_algo": "x"}},
            }
        },
        {"text_config": SMALL | {"n_positions": 8, "rope_scaling": {"type": "yarn", "factor": 2}}},
    ],
)
def test_any_damage_to_a_config_is_read_or_refused(write, config):
    folder = write("config.json", config).parent
    for variant in damaged(config):
        write("config.json", variant, folder)
        with suppress(ConfigError):
            assert read_shape(folder).heads >= 1
        try:
            spec = with_checkpoint(LLMSpec("m"), folder)
        except ConfigError:
            continue
        assert with_checkpoint(spec, folder) == spec
