"""Running suites on a server as a user would, and reading the results."""

import json
import shutil

from pytest_trtllm.store.bundled import bundled
from tests.support import models, vllm

SMOLLM = {"model": models.SMOLLM, "revision": models.REVISIONS[models.SMOLLM]}
_FOLDER = "SmolLM2-135M-Instruct"
_PASSES = {"passed", "recorded"}


class Runs:
    """Runs suites in a project that has the bundled references and those of tests/vllm.

    Every run gets `flags`.
    """

    def __init__(self, project, *flags):
        self.project, self.flags = project, flags
        self.references = project.folder / "references"
        for folder in (bundled("references"), vllm.REFERENCES):
            shutil.copytree(folder / _FOLDER, self.references / _FOLDER, dirs_exist_ok=True)
        self._copied = {path: path.read_bytes() for path in self.references.rglob("*.json")}

    def __call__(self, url, suites, *flags, beside=(), **keys):
        """Run the suites, or with None the default ones, and return the results by task.

        `keys` are those of the server's row, which is SmolLM2 in bfloat16 unless they say
        otherwise. `beside` are further rows of that model. A suite's `file` is in tests/vllm.
        """
        model = {key: keys.pop(key) for key in SMOLLM if key in keys} or SMOLLM
        row = {"dtype": "bfloat16", "url": url, **keys}
        if suites:
            text = json.dumps(suites).replace('"file": "./', f'"file": "{vllm.HERE}/')
            row["suites"] = json.loads(text)
        self.project.write("a.yaml", {"models": [model | {"configs": [row, *beside]}]})
        outcome = self.project.run("--trtllm-config=a.yaml", *self.flags, *flags, timeout=7200)
        print(outcome.text, flush=True)
        assert (outcome.code == 0) == ({*outcome.statuses} <= _PASSES), outcome
        return {result["task"]: result for result in outcome.results}

    def new_references(self):
        """Return the paths of the references that the runs so far have recorded or added to."""
        return [
            path
            for path in self.references.rglob("*.json")
            if path.read_bytes() != self._copied.get(path) and ".baseline" not in path.suffixes
        ]


def said(result):
    """Return a result's status, summary and details as one text."""
    return "\n".join((result["status"], result["summary"], *result["details"]))


def statuses(results):
    """Return each task's status."""
    return {task: result["status"] for task, result in results.items()}


def broken(result):
    """Return the parts of a checklist that are broken."""
    return [part for part, status in result["data"]["parts"].items() if status == "broken"]


def assert_passed(results, *tasks):
    """Assert that exactly these tasks ran and that each passed, with or without recording."""
    failures = [result for result in results.values() if result["status"] not in _PASSES]
    assert not failures, "\n\n".join(map(said, failures))
    assert sorted(results) == sorted(tasks), sorted(results)


def named_adapters(folder):
    """Write two adapters into the folder, and return them as NAME=PATH for a server's flags."""
    vllm.adapter_settings(folder)
    return [f"{name}={folder / name}" for name in ("ferries", "trains")]


def assert_adapters_are_judged(run, url):
    """Assert that a server of `named_adapters` passes, and fails if one is taken for the other."""
    right, wrong = (
        vllm.adapter_settings(run.project.folder, name) for name in ("ferries", "trains")
    )
    healthy = run(url, [{"lora": right}])
    [swapped] = run(url, [{"lora": wrong}]).values()
    loaded_for_the_run = run(url, ["lora"])
    assert_passed(healthy, "lora-mixed")
    assert swapped["status"] == "regression"
    assert "adapter ferries" in swapped["data"]["pattern"]
    assert_passed(loaded_for_the_run, "lora-mixed", "lora-switching", "lora-eviction")
