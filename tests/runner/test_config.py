import io

import pytest

from pytest_trtllm.core.errors import ConfigError
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.formats.config import read_config
from pytest_trtllm.runner.cases import Planner
from pytest_trtllm.store.bundled import bundled
from pytest_trtllm.store.models import Models
from pytest_trtllm.tasks.suites import SUITES


def cases(path, backend=None, url=None):
    return Planner(Models(Settings(), io.StringIO()), backend, url).suite_cases(read_config(path))


def test_models_times_configurations_times_suites(project):
    project.write("conf/prompts.txt", "Hello\n")
    project.write("conf/prod.yaml", {"tensor_parallel_size": 4})
    path = project.write(
        "conf/accuracy.yaml",
        """
        models:
          - model: org/big
            dtype: bf16
            suites: [short, {similarity: {threshold: 0.9}}]
            configs:
              - {tp_size: 2, pp: 2}
              - {checkpoint: org/big-FP8, options: prod.yaml, suites: drift, prompts: prompts.txt}
          - org/small
        """,
    )
    found = cases(path)
    assert [(case.suite, case.name) for case in found] == [
        ("drift", "big-bfloat16-tp2-pp2"),
        ("similarity", "big-bfloat16-tp2-pp2"),
        ("drift", "big-big-FP8-bfloat16-tp4-prompts"),
        ("drift", "small-auto"),
    ]
    assert found[1].task.threshold == 0.9
    assert [request.prompt for request in found[2].task.requests] == ["Hello"]
    assert {case.spec.backend for case in found} == {"tensorrt-llm"}


def test_the_flag_overrides_the_files_backend_but_not_a_rows_own(project):
    rows = ["a", {"model": "b", "url": "http://localhost:1"}]
    path = project.write("accuracy.yaml", {"backend": "auto", "models": rows})
    assert [case.spec.backend for case in cases(path)] == ["auto", "openai"]
    flagged = [(case.spec.backend, case.backends) for case in cases(path, "transformers")]
    assert flagged == [("transformers", ()), ("transformers", ("openai",))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found nothing; give a mapping"),
        ("modles: [a]", "Did you mean 'models'"),
        ("models: []", "at least 1"),
        ("version: 2\nmodels: [a]", "upgrade pytest-trtllm"),
        ("backend: tensorrt\nmodels: [a]", "unknown backend"),
        ("models: [{dtype: half}]", "no model is named"),
        ("models: [{model: a, configs: []}]", "at least 1"),
        ("models: [{model: a, configs: [{dtpye: half}]}]", "config 1: .*Did you mean 'dtype'"),
        ("models: [{model: a, tp: 2, tp_size: 4}]", "given twice"),
        ("models: [{model: a, suites: []}]", "at least 1"),
        ("models: [{model: a, suites: [drfit]}]", "Did you mean 'drift'"),
        ("models: [{model: a, suites: [{drift: {steps: 1}}]}]", "unknown setting of drift"),
        ("models: [{model: a, suites: [{drift: {max_new_tokens: x}}]}]", "max_new_tokens is 'x'"),
        ("models: [{model: a, backends: [transformer]}]", "Did you mean 'transformers'"),
        ("models: [{model: a, prompts: 3}]", "model 1: prompts is 3; it should be a valid string"),
        ("models: [{model: a, configs: [{configs: [{}]}]}]", "belongs beside model"),
        ("models:\n- model: a\n  checkpoint:\n", "checkpoint is empty"),
        ("models:\n- model: a\n  options:\n  max_batch_size: 2", "options is empty"),
        ("models: [{model: a, checkpoint: null}]", "checkpoint is empty"),
        ("models: [{model: a, checkpoint: b, configs: [{checkpoint: }]}]", "checkpoint is empty"),
        ("models:\n- model: a\n  url:\n  tp: 2", "line 3: url is empty"),
        ("models: [{model: a, suites: [{drift: {prompts: }}]}]", "prompts is empty"),
        ("models: [{model: a, prompts: gone.txt}]", "cannot read .*gone.txt"),
        ("models: [{model: a, prompts: p.txt, suites: [summarization]}]", "takes prompts"),
    ],
)
def test_a_mistake_names_the_file_and_the_next_step(project, text, message):
    with pytest.raises(ConfigError, match=f"accuracy.yaml.*{message}"):
        cases(project.write("accuracy.yaml", text))


def test_null_cancels_a_default_and_some_blanks_have_a_meaning(project):
    text = """
        models:
          - model: a
            checkpoint: b
            suites:
              - drift:
            configs:
              - {checkpoint: null, quantization: null}
              - options:
                  cuda_graph_config:
        """
    plain, graphless = (case.spec for case in cases(project.write("accuracy.yaml", text)))
    assert (plain.checkpoint, graphless.options) == (None, {"cuda_graph_config": None})


def test_rows_keep_their_servers_and_their_names(project):
    configs = [{}, {"url": "http://localhost:2"}, {"server": ["serve", "a"]}]
    path = project.write("accuracy.yaml", {"models": [{"model": "a", "configs": configs}]})
    found = cases(path, url="http://localhost:1")
    assert [case.spec.url for case in found] == ["http://localhost:1", "http://localhost:2", None]
    assert [case.name for case in found] == ["a-auto", "a-auto-2", "a-auto-3"]
    assert len({case.spec.label for case in found}) == 3


@pytest.mark.parametrize("suite", SUITES)
def test_every_suite_that_a_config_can_name_has_its_test(suite):
    assert f'trtllm_suite("{suite}")' in (bundled("suites") / f"test_{suite}.py").read_text()


@pytest.mark.parametrize("name", ["quick.yaml", "full.yaml"])
def test_the_bundled_configs_pin_every_hub_model(name):
    specs = [case.spec for case in cases(bundled("suites") / name)]
    assert specs
    assert [spec.model for spec in specs if not spec.revision and not spec.no_weights] == []
