"""An export's files are checked whichever suites a row names, and whatever the flags."""

from safetensors.torch import save_file

from tests.support import damage

FLAGS = ("--trtllm-backend=transformers", "--trtllm-config=accuracy.yaml")


def test_no_suite_and_no_reason_passes_a_damaged_export(project, pythia, exported):
    tensors = damage.copy_of(exported["pythia", "llmcompressor-int4"], project.folder / "export")
    tensors["gpt_neox.layers.2.attention.dense.weight_scale"] *= 1.25
    save_file(tensors, project.folder / "export/model.safetensors")
    row = {"model": str(pythia), "checkpoint": "./export", "suites": ["drift", "similarity"]}
    project.write("accuracy.yaml", {"models": [row]})
    accepting = ("--trtllm-record", "--trtllm-accept", "--trtllm-accept-reason=4 bits")
    for flags in ((), accepting):
        outcome = project.run(*FLAGS, *flags)
        assert (outcome.code, outcome.statuses) == (1, ["regression"] * 2), outcome
        for result in outcome.results:
            assert [finding["rule"] for finding in result["data"]["findings"]] == ["damaged-export"]
            assert "layers.2.attention.dense" in result["summary"]
    assert not list(project.folder.glob("references/*/*.json"))
