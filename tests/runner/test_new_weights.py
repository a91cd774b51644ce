"""The recipe of docs/new-weights.md, over several weeks of a small model's training."""

import json
import re
import shlex
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
import yaml

from pytest_trtllm import Audit
from pytest_trtllm.backends.oracle import model as oracle_model
from pytest_trtllm.core.capabilities import with_rounding
from pytest_trtllm.pool.resolver import for_oracle
from pytest_trtllm.tasks.task import DATA
from tests.backends.transformers.test_random_weights import NARROW, synthesized
from tests.support import models
from tests.support.bench import context_of

pytestmark = pytest.mark.slow

PAGE = (models.ROOT / "docs/new-weights.md").read_text(encoding="utf-8")
ARTICLES = (DATA / "summaries.jsonl").read_text(encoding="utf-8").splitlines()[:12]
TEXT = "\n".join(json.loads(line)["article"] for line in ARTICLES)


@pytest.fixture(scope="module")
def weeks(tmp_path_factory):
    """The folders of a small model, and of its weights after each of three weeks of training."""
    root = tmp_path_factory.mktemp("weeks")
    random = synthesized(root, {"model_type": "llama", "num_hidden_layers": 2, **NARROW})
    model = transformers.AutoModelForCausalLM.from_pretrained(random).float()
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(random)(TEXT).input_ids)
    batch = ids[: len(ids) // 32 * 32].view(-1, 32)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    folders = []
    for week, steps in enumerate((8, 2, 2, 16)):
        for _ in range(steps):
            with torch.enable_grad():
                model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        folders.append(shutil.copytree(random, root / f"week-{week}"))
        model.save_pretrained(folders[-1])
    return folders


def test_a_worse_model_and_a_broken_engine_each_fail_and_nothing_piles_up(project, weeks):
    config = yaml.safe_load(re.search("^```yaml\n(.*?)^```", PAGE, re.M | re.S)[1])
    [row] = config["models"]
    row |= {"model": str(weeks[0]), "backend": "transformers"}
    row["suites"][0] = {"audit": {"requests": 12, "max_new_tokens": 32}}
    row["suites"][1]["perplexity"] |= {"samples": 32, "max_prompt_tokens": 16}
    project.write("held-out.txt", TEXT)
    candidate = project.folder / row["checkpoint"]
    candidate.parent.mkdir()
    first, gate, accept = map(shlex.split, re.findall("^pytest-trtllm (.*)", PAGE, re.M))

    def run(command, week, *flags, **fields):
        candidate.unlink(missing_ok=True)
        candidate.symlink_to(weeks[week])
        project.write("accuracy.yaml", {"models": [row | fields]})
        outcome = project.command(*command, "--trtllm-report=report", *flags)
        return outcome.code, {result["gate"]: result["status"] for result in outcome.results}

    def stored_files():
        return sorted(project.folder.glob("references/*/*.json"))

    assert run(first, 1, "-m", "not audit") == (0, {"paired": "recorded"})
    files = stored_files()
    assert run(gate, 3) == (0, {"audit": "passed", "paired": "passed"})
    assert "the original model has perplexity" in (project.folder / "report/summary.md").read_text()
    assert run(accept, 3) == (0, {"paired": "recorded"})
    # These weights are better than the model and the first baseline, but not than the last one.
    assert run(gate, 2) == (1, {"audit": "passed", "paired": "regression"})
    report = (project.folder / "report" / "results.json").read_text()
    assert "the weights have changed since the baseline" in report
    assert "pytest-trtllm bisect" not in report
    broken = {"fault": "lost-head"}
    assert run(gate, 3, "-m", "audit", options=broken) == (1, {"audit": "regression"})
    assert run(gate, 3, "-m", "not audit", baseline="other") == (1, {"paired": "inconclusive"})
    assert (stored_files(), len(files)) == (files, 2)


def test_the_oracle_runs_a_derived_checkpoints_weights_and_config(weeks, tmp_path):
    folder = shutil.copytree(weeks[3], tmp_path / "longer")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 9000}))
    plain = models.deployment(weeks[0], checkpoint=str(folder), derived=True)
    plain = models.with_weights(plain, folder)
    rounded = with_rounding(replace(plain, spec=replace(plain.spec, quantization="int8")))
    trained = transformers.AutoModelForCausalLM.from_pretrained(folder).model.layers[1].mlp.up_proj
    errors = []
    for deployment in (plain, rounded, plain.unquantised()):
        model = oracle_model.load(for_oracle(deployment, True), "cpu").model
        weight = model.model.layers[1].mlp.up_proj.weight
        errors.append(float((weight - trained.weight.detach()).norm() / weight.norm()))
        is_derived = deployment.weights_dir == str(folder)
        assert (model.config.max_position_embeddings == 9000) == is_derived
    assert (plain.oracle_can_simulate, rounded.oracle_can_simulate) == (True, True)
    assert errors[0] == 0 < errors[1] < 0.01 < errors[2]


def test_a_derived_file_that_the_oracle_cannot_load_is_not_audited_as_the_model(weeks, tmp_path):
    file = tmp_path / "tuned.gguf"
    file.touch()
    llm = models.engine(weeks[0], dtype="float32")
    spec = replace(llm.spec, checkpoint=str(file), derived=True)
    deployment = replace(llm.deployment, spec=spec, weights_dir=str(file))
    task = Audit.bundled().bind(context_of(deployment))
    assert "tuned.gguf" in task.obstacle(llm.info, None)
