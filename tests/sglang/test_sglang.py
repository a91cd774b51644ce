"""SGLang, healthy and with faults, as a user would run it.

Where TRTLLM_SGLANG names a Python that has SGLang, the real servers are started on the GPU.
Elsewhere their replies are replayed, and whatever needs the oracle or has many replies is left out.
A test asserts last, so that a failure does not hide its later runs.
"""

import contextlib
import json
import shutil

import httpx
import pytest

from tests.support import chat_model, exports
from tests.vllm.runs import (
    Runs,
    assert_adapters_are_judged,
    assert_passed,
    broken,
    named_adapters,
    said,
    statuses,
)

from .servers import FEW_GRAPHS, HERE, IS_LIVE, IS_RECORDING, recorded, started

pytestmark = pytest.mark.slow

# With a real server, references are recorded as they are needed, on the GPU that it shares.
_LIVE_FLAGS = ["--trtllm-record", "--trtllm-oracle-memory=4"]
REFERENCES = HERE / "references"
SUMMARIES = "./../../pytest_trtllm/tasks/data/summaries.jsonl"
NEED_FLAGS = ["repetition_penalty", "presence_penalty", "frequency_penalty", "seed"]
OTHER_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


@pytest.fixture
def run(project):
    """Return the function that runs suites on a server, and gives the results by task."""
    runs = Runs(project, *(_LIVE_FLAGS if IS_LIVE else ()))
    if REFERENCES.exists():
        shutil.copytree(REFERENCES, runs.references, dirs_exist_ok=True)
    return runs


@pytest.fixture
def replayed(run):
    """Return a context for the runs that CI repeats, from a server's replies of a given name.

    A test has these runs first, as all the references that exist by their end are stored.
    """

    @contextlib.contextmanager
    def replayed(name, server):
        with recorded(name, server) as url:
            yield url
        if IS_RECORDING:
            for path in run.new_references():
                stored = REFERENCES / path.relative_to(run.references)
                stored.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, stored)

    return replayed


def drop_after_first_token(url):
    """Return by how many nats a frequency penalty of 2 lowers a token just after it was generated.

    A bias forces that token. SGLang's logprobs come after both, so the runner-up's shows the drop.
    """
    runners_up = []
    for penalty in (0, 2):
        sampling = {"max_new_tokens": 2, "temperature": 0, "frequency_penalty": penalty}
        body = {"text": "Count:", "return_logprob": True, "top_logprobs_num": 2}
        body["sampling_params"] = sampling | {"logit_bias": {"1000": 60}}
        reply = httpx.post(f"{url}/generate", json=body, trust_env=False, timeout=300).json()
        _, (logprob, *_) = reply["meta_info"]["output_top_logprobs"][1]
        runners_up.append(logprob)
    return runners_up[1] - runners_up[0]


def teach_to_end_its_reasoning(model):
    """Make the model write </think> for a full stop, as SGLang's grammars wait for that marker."""
    from safetensors.torch import load_file, save_file

    vocabulary = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]
    weights = load_file(path := model / "model.safetensors")
    rows = weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
    rows[vocabulary["</think>"]] = 1.1 * rows[vocabulary["."]]
    # An untrained token would make it end its turn at once.
    rows[vocabulary["<think>"]] = 0.9 * rows[vocabulary[":"]]
    # The file is a link into the hub's cache.
    path.unlink()
    save_file(weights, path, {"format": "pt"})


def test_the_default_configuration_passes(run, replayed, smollm):
    perplexity = {"perplexity": {"file": SUMMARIES, "samples": 24, "max_prompt_tokens": 64}}
    with started(smollm, cache_tokens=24576) as server:
        with replayed("default", server) as url:
            penalty = drop_after_first_token(url)
            results = run(url, ["drift", "text", "chat", perplexity])
        if IS_LIVE:
            workloads = run(server, ["audit", "reuse", "ragged", "pressure", "long"])
            scored = [
                "similarity",
                "summarization",
                {"passkey": {"lines": 8, "max_new_tokens": 8}},
                {"custom": {"file": "./counting.jsonl", "scorer": "starts_with"}},
                {"sampler": {"leave_out": NEED_FLAGS}},
            ]
            others = run(server, scored)
    assert_passed(results, "short", "text", "chat", "perplexity-summaries")
    # This is why the dialect refuses penalties under the overlap scheduler.
    assert penalty == pytest.approx(0, abs=0.5)
    if IS_LIVE:
        assert_passed(workloads, "audit", "reuse", "ragged", "pressure", "long", "long-decode")
        assert_passed(
            others, "similarity", "summarization", "passkey", "custom-counting", "sampler"
        )


def test_its_sampler_passes_with_nothing_left_out(run, replayed, smollm):
    """The same server also tries the other attention backend and the other form of stream."""
    flags = "--disable-overlap-schedule", "--enable-deterministic-inference"
    flags += "--attention-backend", "triton", "--incremental-streaming-output"
    with started(smollm, *FEW_GRAPHS, *flags) as server:
        with replayed("sampler", server) as url:
            penalty = drop_after_first_token(url)
            [sampler] = run(url, ["sampler"]).values()
        if IS_LIVE:
            others = run(server, ["drift", "text", "chat", "audit"])
    assert [*sampler["data"]["parts"].values()] == ["held"] * 10, said(sampler)
    assert penalty == pytest.approx(2, abs=0.5)
    if IS_LIVE:
        assert_passed(others, "short", "text", "chat", "audit")


def test_a_wrong_rope_base_and_another_template_are_named(run, replayed, smollm, project):
    """They share a server, as neither suite uses what the other's fault is in."""
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 110_000}}
    flags = "--json-model-override-args", json.dumps(rope)
    flags += "--chat-template", project.write("other.jinja", OTHER_TEMPLATE)
    with started(smollm, *FEW_GRAPHS, *flags) as server:
        with replayed("rope-and-template", server) as url:
            results = run(url, ["drift", "chat"])
        if IS_LIVE:
            [audit] = run(server, ["audit"]).values()
    drift = results["short"]
    assert (drift["status"], drift["data"]["fault"]) == ("regression", "rope-base")
    assert broken(results["chat"]) == ["prompt"]
    if IS_LIVE:
        assert audit["status"] == "regression"


def test_its_tool_parser_passes_and_a_missing_reasoning_parser_is_named(run, replayed, tmp_path):
    model = chat_model.write(tmp_path / "model")
    with (
        started(model, *FEW_GRAPHS, "--tool-call-parser", "qwen") as server,
        replayed("tool-parser", server) as url,
    ):
        [chat] = run(url, ["chat"], model=str(model)).values()
    assert (broken(chat), chat["data"]["parts"]["tool parser"]) == (["reasoning parser"], "held")
    assert "--reasoning-parser" in said(chat)


def test_both_parsers_pass(run, replayed, tmp_path):
    model = chat_model.write(tmp_path / "model")
    if IS_LIVE:
        teach_to_end_its_reasoning(model)
    flags = "--tool-call-parser", "qwen", "--reasoning-parser", "qwen3"
    with started(model, *FEW_GRAPHS, *flags) as server, replayed("parsers", server) as url:
        [chat] = run(url, ["chat"], model=str(model)).values()
    assert [*chat["data"]["parts"].values()] == ["held"] * 8, said(chat)


if IS_LIVE:  # No replies are kept for these.

    def test_adapters_pass_and_other_weights_under_a_name_fail(run, smollm, project):
        flags = "--enable-lora", "--max-loras-per-batch", 3, "--max-lora-rank", 64, "--lora-paths"
        with started(smollm, *FEW_GRAPHS, *flags, *named_adapters(project.folder)) as url:
            assert_adapters_are_judged(run, url)

    def test_speculation_passes_and_its_lost_stops_are_found(run, smollm):
        """SGLang 0.5.16 looks for no stop in the draft tokens that reach `max_new_tokens`."""
        with started(smollm, *FEW_GRAPHS, "--speculative-algorithm", "NGRAM") as url:
            accepted = run(url, ["speculation"], "--trtllm-accept")
            again = run(url, ["speculation", "text"])
        assert broken(again.pop("text")) == ["stop words", "end token", "end_id"]
        assert_passed(accepted, "speculation")
        assert_passed(again, "speculation")

    def test_an_fp8_kv_cache_in_pages_passes_only_if_it_is_declared(run, smollm):
        with started(smollm, *FEW_GRAPHS, "--kv-cache-dtype", "fp8_e4m3", "--page-size", 64) as url:
            declared = run(url, ["drift", "audit", "reuse"], kv_cache_dtype="fp8")
            [refused] = run(url, ["drift"]).values()
        assert_passed(declared, "short", "audit", "reuse")
        assert "no kv_cache_dtype, but /server_info reports fp8_e4m3" in said(refused)

    def test_float16_passes_and_is_not_taken_for_bfloat16(run, smollm):
        with started(smollm, *FEW_GRAPHS, "--dtype", "float16") as url:
            declared = run(url, ["drift", "audit", "ragged"], dtype="float16")
            [refused] = run(url, ["drift"]).values()
        assert_passed(declared, "short", "audit", "ragged")
        assert "/server_info reports float16" in said(refused)

    def test_a_damaged_layer_fails(run, smollm, tmp_path):
        from safetensors.torch import load_file, save_file

        model = shutil.copytree(smollm, tmp_path / "damaged")
        weights = load_file(smollm / "model.safetensors")
        name = "model.layers.12.mlp.down_proj.weight"
        weights[name] = 0.8 * weights[name]
        save_file(weights, model / "model.safetensors", {"format": "pt"})
        with started(model, *FEW_GRAPHS) as url:
            results = run(url, ["drift", "audit"])
        assert statuses(results) == {"short": "regression", "audit": "regression"}

    def test_an_fp8_export_passes_its_default_suites(run, smollm):
        [export] = exports.made({"smollm": (smollm, ["llmcompressor-fp8-dynamic"])}).values()
        with started(export, *FEW_GRAPHS) as url:
            results = run(url, None, checkpoint=str(export))
        assert_passed(results, "export", "export-cost", "short", "audit")
