"""`python -m tests.vllm.record` records the references that ./run vllm lacks.

Each has the floor of its row's dtype alone, as the others take an hour on a CPU without them.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

from pytest_trtllm.core.spec import short_name
from pytest_trtllm.store.bundled import bundled
from pytest_trtllm.store.references import References
from pytest_trtllm.tasks import suites
from tests.runner.test_config import cases
from tests.support import models
from tests.support.bench import Bench, context_of, key_of
from tests.support.vllm import HERE, REFERENCES, adapter_settings


def main(scratch):
    model, name = models.folder(models.SMOLLM), short_name(models.SMOLLM)
    references = References([REFERENCES, bundled("references")])
    wanted = [(case.task, case.spec.dtype) for case in cases(HERE / "suites.yaml")]
    wanted += [(one, "bfloat16") for one in suites.tasks("lora", adapter_settings(scratch), HERE)]
    for task, dtype in wanted:
        deployment = models.deployment(model, backend="openai")
        deployment = replace(deployment, spec=task.spec_for(deployment.spec))
        key = key_of(model, name, task.bind(context_of(deployment)))
        if key and not references.find(key):
            reference = Bench(model, task, dtypes=[dtype]).reference
            # A reference that lists no floors counts as having tried all, and would gain none.
            reference = replace(reference, provenance={"floors": [dtype]})
            print(references.save(key, reference), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
