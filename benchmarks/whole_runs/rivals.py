"""The accuracy tests that users run today, each as a whole process on a running server."""

import json
from importlib.util import find_spec
from pathlib import Path

import httpx
import yaml

from . import timing

# Both send so many requests at a time, which is the batch size of TensorRT-LLM's test.
CONCURRENCY = 128
ROUGE_SAMPLES = 512


def rouge(url, model, datasets, folder, limit):
    """Return the timing of TensorRT-LLM's ROUGE test, on `limit` articles if that is given."""
    script = Path(__file__).with_name("rouge_test.py")
    articles = datasets / "cnn_dailymail" / "test.jsonl"
    return timing.timed([script, url, model, articles, limit or ROUGE_SAMPLES], folder)


def write_gsm8k_task(datasets, folder):
    """Write lm-eval's own GSM8K task into the folder, with its data read from local files."""
    package = Path(find_spec("lm_eval").origin).parent
    files = {split: str(datasets / "gsm8k" / f"{split}.jsonl") for split in ("train", "test")}
    task = yaml.safe_load((package / "tasks" / "gsm8k" / "gsm8k.yaml").read_text())
    task |= {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": files}}
    (folder / "gsm8k.yaml").write_text(json.dumps(task))


def gsm8k(url, model, datasets, folder, limit):
    """Return the timing of lm-eval's GSM8K task, on `limit` problems if that is given."""
    write_gsm8k_task(datasets, folder)
    settings = {
        "model": httpx.get(f"{url}/v1/models", trust_env=False).json()["data"][0]["id"],
        "base_url": f"{url}/v1/completions",
        "tokenizer": model,
        "num_concurrent": CONCURRENCY,
    }
    model_arguments = ",".join(f"{name}={value}" for name, value in settings.items())
    arguments = ["-m", "lm_eval", "--model", "local-completions", "--model_args", model_arguments]
    arguments += ["--tasks", folder / "gsm8k.yaml"]
    if limit:
        arguments += ["--limit", limit]
    return timing.timed(arguments, folder)
