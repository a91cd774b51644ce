import io
import json
import shutil
from types import SimpleNamespace

import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.store.models import Models
from tests.support import models


def finder(root=None):
    return Models(Settings(models_root=root), io.StringIO())


@pytest.fixture
def offline(monkeypatch):

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("place", ["EleutherAI/pythia-14m", "pythia-14m"])
def test_the_root_comes_before_the_hub(pythia, tmp_path, place):
    (tmp_path / place).parent.mkdir(exist_ok=True)
    (tmp_path / place).symlink_to(pythia)
    assert finder(tmp_path).locate(models.PYTHIA) == tmp_path / place


def test_a_mistyped_root_is_an_error_even_for_a_hub_model(tmp_path):
    with pytest.raises(ConfigError, match=r"modles.*LLM_MODELS_ROOT"):
        finder(tmp_path / "modles").locate(models.PYTHIA)


def test_a_mistyped_model_lists_where_we_looked(tmp_path, offline):
    with pytest.raises(ConfigError) as caught:
        finder(tmp_path).locate("EleutherAI/pithia")
    for place in (tmp_path / "EleutherAI/pithia", tmp_path / "pithia", "hub, at main: offline"):
        assert str(place) in str(caught.value)


def test_offline_a_pinned_revision_is_found_in_the_cache_and_no_other(pythia, offline):
    assert finder().locate(f"{models.PYTHIA}@{models.REVISIONS[models.PYTHIA]}") == pythia
    with pytest.raises(ConfigError, match="offline"):
        finder().locate(models.PYTHIA, "0" * 40)


@pytest.mark.slow
def test_a_download_takes_one_line_and_fetches_the_pinned_revision(project, tmp_path):
    revision = models.REVISIONS[models.PYTHIA]
    project.write(
        "test_it.py",
        f"""
        import pytest

        @pytest.mark.llm("{models.PYTHIA}", revision="{revision}")
        def test_it(llm_model_dir):
            assert llm_model_dir.name == "{revision}"
            assert (llm_model_dir / "model.safetensors").stat().st_size > 1e7
            assert (llm_model_dir / "tokenizer.json").exists()
        """,
    )
    outcome = project.pytest(HF_HUB_CACHE=tmp_path / "hub")
    assert outcome.code == 0
    assert f"\nfetching {models.PYTHIA}\n" in outcome.text
    assert "%|" not in outcome.text


def test_a_model_that_is_up_to_date_is_found_quietly(pythia, tmp_path, monkeypatch):
    """A branch moves, so here the hub's `main` is the pinned commit."""
    cached = tmp_path / pythia.parents[1].name
    (cached / "refs").mkdir(parents=True)
    (cached / "refs/main").write_text(pythia.name)
    (cached / "snapshots").symlink_to(pythia.parent)
    files = [SimpleNamespace(rfilename=path.name) for path in pythia.iterdir()]
    main = SimpleNamespace(sha=pythia.name, siblings=files)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", lambda *_, **__: main)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("no"))
    found = Models(Settings(models_root=None), progress := io.StringIO()).locate(models.PYTHIA)
    assert found.samefile(pythia)
    assert progress.getvalue() == ""


def test_incomplete_weights_are_named(pythia, tmp_path):
    shutil.copy(pythia / "config.json", tmp_path)
    with pytest.raises(ConfigError, match="no weights"):
        finder().locate(str(tmp_path))
    (tmp_path / "model-1.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ConfigError, match="git lfs pull"):
        finder().locate(str(tmp_path))
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ConfigError, match=r"lacks model-2\.safetensors"):
        finder().locate(str(tmp_path))
