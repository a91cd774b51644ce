import json
import re

import pytest

from pytest_trtllm.pool.known_bugs import KNOWN_BUGS, known_bug
from tests.support.models import ROOT

YARN = {"rope_type": "yarn", "factor": 8.0}
OLMO3 = {"model_type": "olmo3", "rope_scaling": YARN}
OLMO3_BY_LAYER = {"model_type": "olmo3", "rope_parameters": {"full_attention": YARN}}
DEEPSEEK = {"model_type": "deepseek_v2", "rope_scaling": YARN | {"mscale_all_dim": 0.707}}
RESAVED = {"model_type": "llama", "rope_parameters": {"rope_theta": 5e5}}


@pytest.mark.parametrize(
    ("config", "wrong", "right"),
    [
        (OLMO3, ["5.0.0", "5.5.4", "5.12.1"], ["4.57.6", "5.13.0"]),
        (OLMO3_BY_LAYER, ["5.5.4"], ["5.13.0"]),
        ({"model_type": "olmo3"}, [], ["5.5.4"]),
        (DEEPSEEK, ["4.54.0", "5.14.1", "5.6.0.dev0"], ["5.15.0", "5.27.1"]),
        ({"model_type": "a_vlm", "text_config": DEEPSEEK}, ["5.5.4"], ["5.15.0"]),
        ({"model_type": "nemotron_h"}, ["5.3.0", "5.14.1"], ["4.57.6", "5.15.0"]),
        ({"model_type": "gemma2"}, ["4.53.1", "5.20.2"], ["5.21.0"]),
        ({"model_type": "gemma2", "attn_logit_softcapping": None}, [], ["5.5.4"]),
        ({"model_type": "llama", "rope_theta": 5e5}, [], ["4.53.1", "4.57.3", "5.5.4"]),
    ],
)
def test_which_releases_are_wrong_for_a_model(tmp_path, config, wrong, right):
    (tmp_path / "config.json").write_text(json.dumps(config))
    refused = [v for v in (*wrong, *right) if known_bug(v, tmp_path, self_checked=True)]
    assert refused == wrong


def test_the_self_check_decides_on_the_bugs_that_it_can_see(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(RESAVED))
    assert known_bug("4.57.6", tmp_path, self_checked=False)
    assert not known_bug("4.57.6", tmp_path, self_checked=True)
    assert not known_bug("5.0.0", tmp_path, self_checked=False)


@pytest.mark.parametrize(("kind", "is_suspect"), [("ByteLevel", True), ("Metaspace", False)])
def test_an_earlier_reference_is_doubted_for_its_tokenizer(tmp_path, kind, is_suspect):
    files = {
        "config.json": {"model_type": "llama"},
        "tokenizer_config.json": {"tokenizer_class": "LlamaTokenizerFast"},
        "tokenizer.json": {"pre_tokenizer": {"type": kind}},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert bool(known_bug("5.5.4", tmp_path, self_checked=False)) is is_suspect
    assert not known_bug("5.22.0", tmp_path, self_checked=False)


def test_the_manual_lists_each_bug_with_the_release_that_fixed_it():
    manual = (ROOT / "docs" / "oracle.md").read_text()
    for bug in KNOWN_BUGS:
        row = rf"\| {re.escape(bug.fixed)} \| It {re.escape(bug.description)} \|"
        assert re.search(row, manual.replace("`", "")), bug.description
