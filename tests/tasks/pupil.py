"""A tiny model that learns easy, model-written items by heart, in each dataset's own layout.

No public model that runs in seconds scores above chance on these tasks, so none could fail them.
This one must read the question to answer it, and with its only attention head lost it cannot.
"""

import io
import json
from types import SimpleNamespace

from pytest_trtllm import LLMSpec
from pytest_trtllm.core.frozen import thaw
from pytest_trtllm.core.settings import Settings
from pytest_trtllm.store.datasets import Datasets
from pytest_trtllm.tasks import suites

ITEMS = 48
SETTINGS = {
    "mmlu": {"samples": ITEMS, "shots": 0},
    "gsm8k": {"samples": ITEMS, "shots": 0, "max_new_tokens": 8},
    "json_schema": {"max_new_tokens": 8},
}
SCHEMA = {"type": "object", "properties": {"size": {"type": "integer"}}, "required": ["size"]}
SUMS = [{"prompt": f"Question: Double {n} pears. Answer:", "answer": 2 * n} for n in range(ITEMS)]
SCORER = "def doubled(text, row):\n    return text.split()[-1:] == [str(row['answer'])]\n"
ANSWERS = {
    "mmlu": lambda target: target,
    "gsm8k": lambda target: f"#### {target}",
    "json_schema": lambda target: json.dumps(target["answer"]),
}


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def write_datasets(folder):
    numbers = range(ITEMS)
    (folder / "mmlu" / "test").mkdir(parents=True)
    (folder / "mmlu" / "test" / "counting_test.csv").write_text(
        "".join(f"What is left of {n} over fours?,0,1,2,3,{'ABCD'[n % 4]}\n" for n in numbers)
    )
    sums = ({"question": f"Double {n} pears.", "answer": f"Add.\n#### {2 * n}"} for n in numbers)
    write_lines(folder / "gsm8k" / "test.jsonl", sums)
    boxes = (
        {
            "prompt": [{"role": "user", "content": f"A box of size {n}"}],
            "schema": json.dumps(SCHEMA),
            "completion": json.dumps({"size": n}),
        }
        for n in numbers
    )
    write_lines(folder / "json_mode" / "train.jsonl", boxes)


def write_news(folder):
    """The sums as articles, with highlights that it never writes."""
    rows = ({"id": n, "article": f"Double {n} pears.", "highlights": "x"} for n in range(ITEMS))
    write_lines(folder / "cnn_dailymail" / "test.jsonl", rows)


def bound(suite, datasets, **settings):
    """For a task that does not look at the model."""
    (task,) = suites.tasks(suite, settings, datasets)
    found = Datasets(Settings(datasets=datasets), io.StringIO())
    deployment = SimpleNamespace(spec=LLMSpec("any"))
    return task.bind(SimpleNamespace(deployment=deployment, datasets=found, progress=None))


def train(folder, datasets):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    lessons = [
        [(_text(item.request.prompt).split(), f"{ANSWERS[suite](item.target)} <end>".split())
         for item in bound(suite, datasets, **settings).items]
        for suite, settings in SETTINGS.items()
    ]  # fmt: skip
    words = {word for lesson in lessons for asked, answer in lesson for word in asked + answer}
    ids = {word: index for index, word in enumerate(["<unk>", *sorted(words)])}
    raw = Tokenizer(models.WordLevel(ids, unk_token="<unk>"))
    raw.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=raw, eos_token="<end>", unk_token="<unk>")
    tokenizer.chat_template = "{{ messages[0]['content'] }} JSON:"
    tokenizer.save_pretrained(folder)

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = LlamaConfig(
        vocab_size=len(ids), num_attention_heads=1, eos_token_id=ids["<end>"], **sizes
    )
    model = LlamaForCausalLM(config)
    batches = [
        (torch.tensor([[ids[word] for word in asked + answer] for asked, answer in lesson]),
         len(lesson[0][1]))
        for lesson in lessons
    ]  # fmt: skip
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(1000):
        losses = torch.cat([_losses(model, *batch) for batch in batches])
        if losses.max() < 0.3:
            model.save_pretrained(folder)
            return
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
    raise AssertionError(f"the model did not learn its items: the worst loss is {losses.max()}")


def _losses(model, tokens, answered):
    logprobs = model(tokens[:, :-1], logits_to_keep=answered).logits.log_softmax(-1)
    return -logprobs.gather(-1, tokens[:, -answered:, None]).flatten()


def _text(prompt):
    return prompt if isinstance(prompt, str) else f"{thaw(prompt)[0]['content']} JSON:"
