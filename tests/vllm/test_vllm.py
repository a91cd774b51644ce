"""vLLM's CPU build, healthy and with faults, as a user would run it.

Without a GPU, ./run vllm starts the real server for each test. Elsewhere its replies are replayed.
"""

import json
import re
import shutil

import pytest
import yaml

from tests.support import chat_model, vllm

from .runs import Runs, broken, said, statuses

pytestmark = pytest.mark.slow

[MODEL] = yaml.safe_load((vllm.HERE / "suites.yaml").read_text())["models"]
PLAIN, WORKLOADS, ADAPTERS, SAMPLER = MODEL["configs"]
HERMES = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
# One slot stays empty: on a CPU, requests without an adapter get the one in the last slot.
LORA = ["--enable-lora", "--max-loras", 3]
OTHER_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


@pytest.fixture
def run(project):
    """`run(url, suites)` gives the results by task. Nothing is ever recorded."""
    return Runs(project)


def test_it_passes_as_it_comes(run, smollm):
    with vllm.server("plain", smollm) as url:
        results = run(url, [*PLAIN["suites"], "reuse"])
    unreported = results.pop("reuse")
    assert statuses(results) == dict.fromkeys(("short", "similarity", "text", "chat"), "passed")
    assert "8 more requests for blocks of 128" in said(results["short"])
    assert unreported["status"] == "inconclusive"
    assert "--enable-prompt-tokens-details" in unreported["summary"]


def test_its_sampler_passes_with_nothing_left_out(run, smollm):
    with vllm.server("sampler", smollm, dtype="float32") as url:
        [result] = run(url, SAMPLER["suites"], dtype="float32").values()
    assert result["status"] == "passed"
    assert [*result["data"]["parts"].values()] == ["held"] * 10


if vllm.HAS_CPU_BUILD:  # Too many replies to keep.

    def test_it_passes_the_workloads_and_the_tasks(run, smollm):
        with vllm.server("", smollm, "--enable-prompt-tokens-details", dtype="float32") as url:
            results = run(url, WORKLOADS["suites"], dtype="float32")
        assert len(results) == 9
        assert statuses(results) == dict.fromkeys(results, "passed")
        assert "24 more requests for blocks of 128" in said(results["reuse"])
        refitted = said(results["pressure"]).partition("16 more requests for blocks of 128")[2]
        assert re.search(r"\n[1-9]\d* of 16 prompts had lost blocks", refitted)

    def test_it_passes_with_adapters_that_are_loaded_for_the_run(run, smollm):
        flags = ["--enable-prompt-tokens-details", *LORA]
        with vllm.server("", smollm, *flags, dtype="float32") as url:
            results = run(url, ADAPTERS["suites"], dtype="float32")
        assert [*statuses(results).values()] == ["passed"] * 3
        assert "through the server's 3 slots" in said(results["lora-eviction"])


def test_a_rope_base_that_is_a_tenth_off_is_named(run, smollm):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 110_000}}
    with vllm.server("rope", smollm, "--hf-overrides", json.dumps(rope)) as url:
        [result] = run(url, ["drift"]).values()
    assert result["status"] == "regression"
    found = result["summary"].removeprefix("the RoPE base acts like ").split(", not 100,000")[0]
    assert 106_000 < int(found.replace(",", "")) < 114_000


def test_another_template_and_a_wrong_adapter_are_named(run, smollm, project):
    """They share a server, as neither suite uses what the other's fault is in."""
    right, wrong = (vllm.adapter_settings(project.folder, name) for name in ("ferries", "trains"))
    flags = ["--chat-template", project.write("other.jinja", OTHER_TEMPLATE), *LORA]
    flags += [
        "--lora-modules",
        *(f"{name}={project.folder / name}" for name in ("ferries", "trains")),
    ]
    with vllm.server("template-and-adapters", smollm, *flags) as url:
        chat, healthy = (run(url, [suite]) for suite in ("chat", {"lora": right}))
        [swapped] = run(url, [{"lora": wrong}]).values()
    assert broken(chat["chat"]) == ["prompt"]
    assert "'user\\nSay' in place of [9690, 198, 2683] 'system\\nYou'" in said(chat["chat"])
    assert statuses(healthy) == {"lora-mixed": "passed"}
    assert swapped["status"] == "regression"
    assert "adapter ferries" in swapped["data"]["pattern"]


def test_a_lost_end_id_is_named(run, smollm, tmp_path):
    copy = shutil.copytree(smollm, tmp_path / "served")
    for name in ("config", "generation_config", "tokenizer_config", "special_tokens_map"):
        found = json.loads((path := copy / f"{name}.json").read_text(encoding="utf-8"))
        ends = {"eos_token_id": 0, "eos_token": "<|endoftext|>"}
        path.write_text(json.dumps(found | {key: ends[key] for key in ends if key in found}))
    with vllm.server("lost-end", copy) as url:
        results = run(url, ["text", "chat"])
    assert "end token" in broken(results["text"])
    assert "goes on after the end token" in said(results["text"])
    assert broken(results["chat"]) == ["finish reasons"]


@pytest.mark.parametrize(
    ("name", "flags", "parts", "words"),
    [
        ("parsers", [*HERMES, "--reasoning-parser", "qwen3"], [], "8 of 8 parts passed"),
        ("no-parsers", [], ["tool parser", "reasoning parser"], "--tool-call-parser"),
        (
            "wrong-parser",
            [*HERMES[:2], "pythonic", "--reasoning-parser", "qwen3"],
            ["tool parser"],
            "a call's markup in its content",
        ),
    ],
)
def test_parsers(run, tmp_path, name, flags, parts, words):
    model = chat_model.write(tmp_path / "model")
    with vllm.server(name, model, *flags) as url:
        [result] = run(url, ["chat"], model=str(model)).values()
    assert (result["status"], broken(result)) == ("regression" if parts else "passed", parts)
    assert words in said(result)


def test_reasoning_is_forced_where_the_model_has_to_open_it_too(run, tmp_path):
    template = chat_model.TEMPLATE.replace("assistant\\n<think>\\n", "assistant\\n")
    model = chat_model.write(tmp_path / "model", template.replace("- '\\n</", "- '<think>\\n\\n</"))
    with vllm.server("unopened", model, *HERMES, "--reasoning-parser", "qwen3") as url:
        [result] = run(url, ["chat"], model=str(model)).values()
    assert [*result["data"]["parts"].values()] == ["held"] * 8


def test_speculation_that_has_lost_its_gain_is_a_regression(run, smollm):
    def ngrams(name, length):
        config = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": length + 2}
        flags = ["--speculative-config", json.dumps(config | {"prompt_lookup_min": length})]
        flags += ["--per-request-spec-decode-metrics", "summary", "--enable-prompt-tokens-details"]
        return vllm.server(name, smollm, *flags)

    with ngrams("speculation", 2) as url:
        accepted = run(url, ["speculation"], "--trtllm-accept")
        again = run(url, ["speculation"])
    # It finds few matches of that length, so the tokens stay right and come one at a time.
    with ngrams("speculation-lost", 20) as url:
        [lost] = run(url, ["speculation"]).values()
    assert [*statuses(accepted).values(), *statuses(again).values()] == ["recorded", "passed"]
    assert [one["rule"] for one in lost["data"]["findings"]] == ["fewer-accepted"]
    assert lost["measured"] < lost["limit"] < again["speculation"]["measured"]
