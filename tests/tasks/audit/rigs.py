"""Small random models, and audits of them inside the test's own process."""

from dataclasses import replace

from pytest_trtllm import Audit
from tests.backends.transformers.test_random_weights import NARROW, synthesized
from tests.support.bench import Bench

PROMPTS = [f"{word} {number}" for number, word in enumerate("oak elm ash yew fir box".split() * 4)]  # noqa: SIM905
DENSE = {"model_type": "llama", "num_hidden_layers": 4, **NARROW}
MIXTURE = DENSE | {"model_type": "mixtral", "num_hidden_layers": 3, "num_local_experts": 8}


def task(**settings):
    return Audit(PROMPTS, **{"max_new_tokens": 32, "requests": len(PROMPTS), **settings})


def bench_of(folder, config, **fields):
    return Bench(synthesized(folder, config), task(), **{"dtype": "bfloat16", **fields})


def changed(bench, name, change, **fields):
    """Return a bfloat16 engine in which `change` was applied to the parameter `name`, in place."""
    llm = bench.engine(**fields)
    change(llm.engine.model.get_parameter(name).data)
    return llm


def limited(llm, max_logprobs=None, without=()):
    """Make the engine claim fewer logprobs or features than it has."""
    features = [name for name in llm.info.features if name not in without]
    most = llm.info.max_logprobs if max_logprobs is None else max_logprobs
    llm.info = replace(llm.info, features=features, max_logprobs=most)
    return llm


def rules(verdict):
    return [finding["rule"] for finding in verdict.data["findings"]]


def best(verdict):
    return verdict.data["audit"]["suspects"][0]
