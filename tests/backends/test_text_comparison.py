"""Exports of a real tokenizer: those that behave otherwise, and those only spelled otherwise."""

import json
import shutil

import pytest

from pytest_trtllm.backends import text_comparison
from pytest_trtllm.backends.text_comparison import compare

TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
BRANCHES = {
    "given no generation prompt": "{% if not add_generation_prompt %}.{% endif %}",
    "given tools": "{% if tools %}{{ tools | tojson }}{% endif %}",
    "thinking off": "{% if enable_thinking is false %}<think></think>{% endif %}",
    "given documents": "{% for one in documents or () %}{{ one.text }}{% endfor %}",
    "given own_switch=True": "{% if own_switch %}Be brief.{% endif %}",
    "a system prompt": "{% if messages[0].role == 'system' %}!{% endif %}",
    "a tool call": "{% for m in messages if m.tool_calls %}{{ m.tool_calls | tojson }}{% endfor %}",
    "a tool result": "{% if messages | length > 3 and messages[-1].role == 'tool' %}?{% endif %}",
    "the model refuses it: no": "{{ raise_exception('no') if messages[0].role == 'developer' }}",
}


def copy_of(model, folder):
    return shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))


def edit(path, change):
    content = json.loads(path.read_text(encoding="utf-8"))
    change(content)
    path.write_text(json.dumps(content))


def differences(model, export):
    return compare(str(model), str(export), False)


@pytest.fixture
def export(smollm, tmp_path):
    return copy_of(smollm, tmp_path / "export")


@pytest.fixture
def brief(monkeypatch):
    """Leaves out most of the vocabulary and characters, which take seconds."""
    whole = text_comparison._chunks
    monkeypatch.setattr(
        text_comparison, "_chunks", lambda items: whole(items[:64]) + whole(items[-64:])
    )


def splitting(pattern):
    rule = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return lambda file: file["pre_tokenizer"]["pretokenizers"].insert(0, rule)


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (lambda file: file.update(normalizer={"type": "NFKC"}), "…"),
        (splitting(r"\p{Cyrillic}"), "Паром"),
        (splitting(r"\t"), r"\t"),
        (lambda file: file["model"]["merges"].pop(), "is split with"),
    ],
    ids=["normalizer", "one script", "white space", "the rarest merge"],
)
def test_a_tokenizer_that_splits_some_text_otherwise(smollm, export, brief, change, shown):
    edit(export / "tokenizer.json", change)
    [(part, case)] = differences(smollm, export)
    assert part == "tokenizer"
    assert shown in case


@pytest.mark.parametrize(
    ("settings", "shown"),
    [
        ({"eos_token": "<|endoftext|>"}, "the end token is 0 where the model has 2"),
        ({"split_special_tokens": True}, "is split with"),
        ({"pad_token": "<own pad>"}, "<own pad>"),
        ({"chat_template": None}, "only the model has a chat template"),
        ({"chat_template": "{% if %}"}, "one question cannot be rendered"),
    ],
    ids=["end token", "special tokens", "added token", "no template", "broken template"],
)
def test_other_settings_of_the_tokenizer(smollm, export, brief, settings, shown):
    (export / "special_tokens_map.json").unlink()
    edit(export / "tokenizer_config.json", lambda file: file.update(settings))
    assert shown in str(differences(smollm, export))


def test_saving_again_and_rewording_are_no_difference(smollm, export):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smollm)
    tokenizer.chat_template = "{# new #}" + tokenizer.chat_template.replace("message[", "turn[")
    tokenizer.chat_template = tokenizer.chat_template.replace("for message in", "for turn in")
    tokenizer.save_pretrained(export)
    assert (export / "tokenizer.json").read_bytes() != (smollm / "tokenizer.json").read_bytes()
    assert differences(smollm, export) == []


def test_a_token_that_is_no_longer_left_out_of_the_text(smollm, export, brief):
    def plain(tokens):
        next(token for token in tokens if token["content"] == "<repo_name>")["special"] = False

    edit(export / "tokenizer.json", lambda file: plain(file["added_tokens"]))
    edit(export / "tokenizer_config.json", lambda f: plain(f["added_tokens_decoder"].values()))
    [(_, case)] = differences(smollm, export)
    assert "decoded as '<repo_name>" in case


@pytest.fixture(scope="module")
def rendering(smollm, tmp_path_factory):
    """The first difference between two templates."""
    pair = [text_comparison.Tokenizer(str(copy_of(smollm, tmp_path_factory.mktemp("t") / "m")))]
    pair.append(text_comparison.Tokenizer(pair[0].folder))

    def first(*templates):
        for tokenizer, template in zip(pair, templates, strict=True):
            tokenizer.raw.chat_template = template
            vars(tokenizer).pop("template_variables", None)
        return next(text_comparison._rendering_differences(*pair), None)

    return first


@pytest.mark.parametrize("lost", BRANCHES)
def test_each_lost_branch_of_a_template_is_shown(rendering, lost):
    whole = TURNS + "".join(BRANCHES.values())
    assert lost in rendering(whole, whole.replace(BRANCHES[lost], ""))


@pytest.mark.parametrize("changed", ["", "{% if messages | length > 50 %}Be long.{% endif %}"])
def test_a_branch_that_no_sample_chat_reaches_is_compared_by_its_words(rendering, changed):
    whole = TURNS + "{% if messages | length > 50 %}Summarise.{% endif %}"
    assert "Summarise" in rendering(whole, TURNS + changed)
    assert rendering(whole, whole.replace("m.role", "m['role']")) is None


def test_each_named_template_is_compared(rendering):
    named = {"default": TURNS, "rag": TURNS + "Cite."}
    assert rendering(named, named) is None
    assert "given chat_template=rag" in rendering(named, {**named, "rag": TURNS})


def test_todays_date_and_a_mended_crash_are_no_difference(rendering):
    dated = "{{ strftime_now('%f') }}{% for m in messages %}{{ '>' + m.content }}{% endfor %}"
    assert rendering(dated, dated.replace("m.content", "(m.content or '')")) is None


def test_a_models_own_broken_template_is_nothing_to_keep_to(rendering):
    assert rendering("{% if %}", "{% if %}") is None
