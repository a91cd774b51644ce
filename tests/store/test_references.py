import json
import shutil
from dataclasses import replace

import pytest

from pytest_trtllm.core.errors import ConfigError, MissingReference, StaleReference
from pytest_trtllm.store.bundled import PACKAGE, bundled
from pytest_trtllm.store.fingerprints import Fingerprints
from pytest_trtllm.store.references import FORMAT, Key, Reference, References

KEY = Key("model", "task", {"weights": "w", "prompts": "p"})
REFERENCE = Reference([{"text": "今天\n"}, {"text": "b"}], {"fact": 1}, {"device": "cpu"})


@pytest.fixture
def store(tmp_path):
    return References([tmp_path])


def test_a_reference_is_plain_json_with_one_request_a_line(store):
    path = store.save(KEY, REFERENCE)
    text = path.read_text(encoding="utf-8")
    assert json.loads(text)["format"] == FORMAT
    assert text.splitlines()[-4:-2] == ['{"text":"今天\\n"},', '{"text":"b"}']
    assert store.find(KEY) == REFERENCE


def test_missing_is_told_apart_from_stale_which_says_what_changed(store):
    assert isinstance(store.absence(KEY), MissingReference)
    store.save(KEY, REFERENCE)
    changed = replace(KEY, fingerprint={**KEY.fingerprint, "weights": "other"})
    assert store.find(changed) is None
    assert isinstance(store.absence(changed), StaleReference)
    assert "the weights changed" in str(store.absence(changed))


def test_recording_a_changed_model_keeps_the_old_reference(store):
    store.save(KEY, REFERENCE)
    store.save(replace(KEY, fingerprint={"weights": "other"}), Reference([], {}, {}))
    assert store.find(KEY) == REFERENCE


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.replace(',\n{"text":"b"}', ""), "checksum"),
        (lambda text: text[:-30], "cut off"),
        (lambda text: text.replace(f'"format": {FORMAT}', '"format": 99'), "upgrade pytest-trtllm"),
        (lambda text: text.replace('{"text":"b"}', "7"), "checksum"),
        (lambda text: f"<<<<<<< ours\n{text}=======\n>>>>>>> theirs\n", "merge"),
        (lambda text: "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_reference_is_named_and_never_used(store, damage, message):
    path = store.save(KEY, REFERENCE)
    path.write_text(damage(path.read_text(encoding="utf-8")), encoding="utf-8")
    with pytest.raises(ConfigError, match=message):
        store.find(KEY)


def test_names_cannot_leave_the_folder(store, tmp_path):
    path = store.save(Key("../..", "/etc/x", {}), REFERENCE, "../y")
    assert path.resolve().parent.parent == tmp_path


@pytest.mark.parametrize("inside", [PACKAGE / "references", "site-packages/x"])
def test_recording_into_an_installed_package_is_refused(tmp_path, inside):
    with pytest.raises(ConfigError, match="installed package"):
        References([tmp_path / inside]).save(KEY, REFERENCE)


def test_the_fingerprint_follows_content_and_not_place(pythia, tmp_path):
    prints = Fingerprints(tmp_path / "cache")
    original = prints.model(pythia)
    copy = shutil.copytree(pythia, tmp_path / "copy")

    def changed():
        return [part for part, value in prints.model(copy).items() if value != original[part]]

    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps({**config, "transformers_version": "9"}))
    assert changed() == []
    (copy / "config.json").write_text(json.dumps({**config, "rotary_emb_base": 1}))
    assert changed() == ["config"]
    with (copy / "model.safetensors").open("r+b") as file:
        file.seek(-9, 2)
        file.write(b"\x01\x02")
    (copy / "tokenizer_config.json").write_text("{}")
    assert changed() == ["weights", "config", "tokenizer"]


def test_every_bundled_reference_is_small():
    sizes = {path.name: path.stat().st_size for path in bundled("references").glob("*/*.json")}
    assert sizes
    assert {name: size for name, size in sizes.items() if size >= 200_000} == {}
