"""Adapters as users have them: sound, damaged, or not what they seem."""

import io
import json
import tarfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from pytest_trtllm.core.errors import ConfigError, Unsupported
from pytest_trtllm.core.generation import Adapter
from pytest_trtllm.core.lora import LoraSettings
from pytest_trtllm.formats.adapters import read_settings
from pytest_trtllm.store.adapters import make_adapter
from tests.support import models

from .asking import ask, scores

ATTENTION = ("k_proj", "o_proj", "q_proj", "v_proj")
SAMPLES = {
    "falcon-7b": (16, 32, ("query_key_value",)),
    "llama-3.1-8b-unsloth": (16, 16, (*ATTENTION, "down_proj", "gate_proj", "up_proj")),
    "qwen2.5-math-1.5b": (16, 32, ATTENTION),
}


@pytest.fixture(scope="module")
def engines(tiny):
    return {
        source: models.engine(tiny("llama"), dtype="float32", lora={"source": source})
        for source in ("hf", "nemo")
    }


@pytest.fixture
def folder(tiny, tmp_path):
    return Path(make_adapter(tmp_path / "adapter", tiny("llama")).path)


@pytest.fixture
def members(tiny, tmp_path):
    with tarfile.open(make_adapter(tmp_path / "made.nemo", tiny("llama")).path) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def run(engines, path):
    adapter = Adapter(path)
    return scores(engines[adapter.source].generate([ask(adapter)])[0])


def configure(folder, **keys):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def archived(path, members, mode="w"):
    """A member that is a Path becomes a link to it."""
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, Path):
                member.type, member.linkname, content = tarfile.SYMTYPE, str(content), b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def saved(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def test_every_sample_config_reads_with_its_own_values(shared):
    found = {
        path.name: read_settings(Adapter(path))
        for path in (shared / "formats" / "adapter-configs").iterdir()
    }
    assert found == {
        name: LoraSettings(rank=rank, alpha=alpha, targets=tuple(sorted(targets)))
        for name, (rank, alpha, targets) in SAMPLES.items()
    }


def test_patterns_fit_whole_parts_at_the_end_of_a_name():
    patterns = {"layers.1.mlp.up_proj": 2, "up_proj": 32, "^lm_head": 4}
    settings = LoraSettings.from_hf({"r": 8, "lora_alpha": 8, "rank_pattern": patterns})
    names = ["m.layers.1.mlp.up_proj", "m.layers.11.mlp.up_proj", "m.gate_up_proj", "m.lm_head"]
    assert list(map(settings.rank_of, names)) == [2, 32, 8, 8]
    assert settings.max_rank == 32


_KEYS = st.sampled_from(
    [
        "r",
        "lora_alpha",
        "rank_pattern",
        "alpha_pattern",
        "target_modules",
        "use_rslora",
        "lora",
        "(",
    ]
)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=2),
    max_leaves=4,
)


@given(st.dictionaries(_KEYS, _VALUES, max_size=2))
def test_any_config_is_read_or_refused_clearly(keys):
    for read in (LoraSettings.from_hf, LoraSettings.from_nemo):
        with suppress(ConfigError):
            assert read({"r": 8, "lora_alpha": 8, **keys}).rank_of("q_proj") >= 1


def test_older_pickled_weights_and_a_config_from_windows_give_the_same(engines, folder):
    before = run(engines, folder)
    weights, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    torch.save(load_file(weights), folder / "adapter_model.bin")
    weights.unlink()
    config.write_text(config.read_text(), encoding="utf-16", newline="\r\n")
    assert run(engines, folder) == before
    assert read_settings(Adapter(folder)).alpha == 16


def test_a_compressed_archive_reads_and_nothing_is_extracted(engines, members, tmp_path):
    inner = tmp_path / "inner"
    inner.mkdir()
    others = {"../beside": b"x", str(tmp_path / "absolute"): b"x"}
    dotted = {f"./{name}": content for name, content in members.items()}
    path = archived(inner / "a.nemo", others | dotted, "w:gz")
    assert run(engines, path) == run(engines, tmp_path / "made.nemo")
    assert read_settings(Adapter(path)).rank == 8
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.nemo", "inner", "made.nemo"]


def test_a_link_in_an_archive_is_not_followed(engines, members, tmp_path):
    outside = tmp_path / "outside.yaml"
    outside.write_bytes(members["model_config.yaml"])
    path = archived(tmp_path / "a.nemo", members | {"model_config.yaml": outside})
    with pytest.raises(ConfigError, match=r"no file model_config\.yaml"):
        run(engines, path)
    with pytest.raises(ConfigError, match=r"no file model_config\.yaml"):
        read_settings(Adapter(path))


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_never_run(engines, folder, members, tmp_path, zipped):
    mark = tmp_path / "ran"

    class Code:
        def __reduce__(self):
            return Path.touch, (mark,)

    data = saved({"weight": Code()}, _use_new_zipfile_serialization=zipped)
    (folder / "adapter_model.safetensors").unlink()
    (folder / "adapter_model.bin").write_bytes(data)
    for path in folder, archived(tmp_path / "a.nemo", members | {"model_weights.ckpt": data}):
        with pytest.raises(ConfigError, match="more than tensors" if zipped else "not a whole zip"):
            run(engines, path)
    assert not mark.exists()


def test_an_archives_alpha_scales_it(engines, members, tmp_path):
    weights = torch.load(io.BytesIO(members["model_weights.ckpt"]), weights_only=True)
    halved = {name: w.float() / (2 if "linear_out" in name else 1) for name, w in weights.items()}
    files = {
        "model_config.yaml": b"lora: {rank: 8, alpha: 16}",
        "model_weights.ckpt": saved(halved),
    }
    path = archived(tmp_path / "a.nemo", files)
    assert run(engines, path) == pytest.approx(run(engines, tmp_path / "made.nemo"), abs=1e-5)


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({"use_dora": True}, Unsupported, "has use_dora"),
        ({"modules_to_save": ["lm_head"]}, Unsupported, "has modules_to_save"),
        ({"init_lora_weights": "pissa_niter_4"}, Unsupported, "has init_lora_weights"),
        ({"peft_type": "IA3"}, ConfigError, "not the config of a LoRA adapter"),
        ({"r": 4}, ConfigError, "the rank 4, but matrices of size"),
        ({"lora_alpha": None}, ConfigError, "alpha is None"),
        ({"alpha_pattern": {"(": 1}}, ConfigError, "bad pattern"),
    ],
)
def test_what_would_be_served_wrongly_is_refused(engines, folder, keys, error, message):
    configure(folder, **keys)
    with pytest.raises(error, match=message) as caught:
        run(engines, folder)
    assert str(folder) in str(caught.value)


def test_damaged_or_missing_weights_are_named(engines, folder):
    path = folder / "adapter_model.safetensors"
    whole = path.read_bytes()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for changed, message in (
        (dict(list(tensors.items())[1:]), "but matrices of size"),
        ({}, "has no weights"),
    ):
        save_file(changed, path)
        with pytest.raises(ConfigError, match=message):
            run(engines, folder)
    save_file(tensors | {"base_model.model.lm_head.weight": torch.ones(1)}, path)
    with pytest.raises(Unsupported, match=r"has base_model\.model\.lm_head\.weight"):
        run(engines, folder)
    path.write_bytes(whole[:-9])
    with pytest.raises(ConfigError, match=r"the adapter .* is not valid .*(?i:incomplete)"):
        run(engines, folder)
    with pytest.raises(ConfigError, match="there is no adapter"):
        run(engines, folder / "elsewhere")


@pytest.mark.parametrize("name", ["a", "a.nemo"])
def test_another_models_adapter_is_refused(engines, pythia, tmp_path, name):
    with pytest.raises(ConfigError, match="give the model that it was trained on"):
        run(engines, make_adapter(tmp_path / name, pythia).path)
