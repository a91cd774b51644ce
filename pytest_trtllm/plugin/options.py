"""Our flags. Each is also a setting: --trtllm-models-root is trtllm_models_root."""

from __future__ import annotations

import argparse
import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pytest


class Option(NamedTuple):
    """A flag's kind ("flag", "text", "path" or "number"), and what --help shows for it."""

    kind: str
    metavar: str | None
    help: str


_TABLE = {
    "config": ("path", "FILE", "the models and suites to test (default: the bundled quick.yaml)"),
    "model": ("text", "MODEL", "test this path, hub id or folder under the models root instead"),
    "checkpoint": ("text", "MODEL", "load this, and judge it against the model's references"),
    "suites": ("text", "A,B", "the suites to run on the model (default: drift)"),
    "dtype": ("text", "A,B", "float32, float16, bfloat16 or auto"),
    "quantization": ("text", "NAME", "such as fp8; a quantised checkpoint must agree"),
    "tp": ("text", "N,M", "tensor parallel sizes"),
    "pp": ("text", "N,M", "pipeline parallel sizes"),
    "options": ("path", "FILE", "the engine's options, such as an extra_llm_api_options file"),
    "prompts": ("path", "FILE", "your own prompts: text, JSONL or CSV"),
    "backend": ("text", "NAME", "tensorrt-llm (the default), transformers, openai or auto"),
    "url": ("text", "URL", "a running OpenAI-compatible server"),
    "against": ("text", "URL", "compare the engine with this server, in the suite parity"),
    "launcher": ("text", "COMMAND", "prefixes the engine's command; may end in another Python"),
    "oracle_launcher": ("text", "COMMAND", "the same for the oracle, which records references"),
    "address": ("text", "HOST", "this host's address, for workers on other hosts"),
    "models_root": ("path", "DIR", "where models lie (default: $LLM_MODELS_ROOT)"),
    "datasets": ("path", "DIR", "where datasets lie (default: the hub)"),
    "references": ("path", "DIR", "where references lie (default: references/, then the bundled)"),
    "cache": ("path", "DIR", "for built engines (default: ~/.cache/pytest-trtllm)"),
    "cache_size": ("number", "GIB", "the most that built engines may take (default: 200)"),
    "oracle_memory": ("number", "GIB", "the most of a device that recording takes (default: all)"),
    "convert_script": ("path", "FILE", "TensorRT-LLM's enc_dec/convert_checkpoint.py"),
    "report": ("path", "DIR", "write results.json, report.html and summary.md here"),
    "record": ("flag", None, "create the references that are missing"),
    "update": ("flag", None, "also record them for a model whose own files have changed"),
    "accept": ("flag", None, "store this run as its configurations' baseline"),
    "accept_reason": ("text", "TEXT", "why a baseline may be far from the reference"),
    "load_timeout": ("number", "SECONDS", "for building, loading or recording (default: 3600)"),
    "generate_timeout": ("number", "SECONDS", "for one call to the engine (default: 1800)"),
    "search_timeout": ("number", "SECONDS", "for naming a failure's cause (default: 120; 0: off)"),
    "strict": ("flag", None, "fail the tests that this machine cannot run, instead of skipping"),
    "git_bisect": ("flag", None, "exit as `git bisect run` expects: 1 is bad, and 125 a skip"),
    "own_checks": ("number", "N", "checks in your own tests, for the false-alarm budget (10)"),
    "only": ("text", "A,B", "run only these tests or groups of tests"),
    "shard": ("text", "I/N", "run the I-th of N parts of the selection, from 1"),
    "durations": ("path", "FILE", "an earlier results.json, to balance shards and jobs by"),
    "test_list": ("path", "FILE", "run only the tests in this list, in TensorRT-LLM's format"),
    "waives": ("path", "FILE", "waive the tests in this list, in TensorRT-LLM's format"),
    "platform": ("text", "A,B", "this machine's names in `full:NAME/` lines (default: its GPUs')"),
}
OPTIONS = {name: Option(*entry) for name, entry in _TABLE.items()}
# The flags that describe --trtllm-model, in place of a config row's keys.
OF_THE_MODEL = ("checkpoint", "suites", "dtype", "quantization", "tp", "pp", "options", "prompts")
# One letter lost, added, changed or swapped is above this. Two lost, as in tllm, are not.
_PREFIX_LIKENESS = 0.82


def flag(name: str) -> str:
    """Return the command-line flag of an option, such as --trtllm-models-root for models_root."""
    return f"--trtllm-{name.replace('_', '-')}"


# The flags that take a value.
WITH_VALUE = {flag(name) for name, option in OPTIONS.items() if option.kind != "flag"}


def with_flags(words: Sequence[str], *flags: str) -> list[str]:
    """Return a command line with `flags` added at its end, but before any `--`.

    After a `--` they would be taken for test paths.
    """
    end = words.index("--") if "--" in words else len(words)
    return [*words[:end], *flags, *words[end:]]


def without_flags(words: Sequence[str], *flags: str) -> list[str]:
    """Return a command line without these flags, each of which takes a value, and their values."""
    kept = []
    remaining = iter(words)
    for word in remaining:
        if word in flags:
            next(remaining, None)
        elif word.partition("=")[0] not in flags:
            kept.append(word)
    return kept


def declare(parser: pytest.Parser) -> None:
    """Add each of our options to pytest's parser, both as a flag and as a setting."""
    group = parser.getgroup("trtllm", "accuracy tests for TensorRT-LLM")
    for name, (kind, metavar, text) in OPTIONS.items():
        if kind == "flag":
            group.addoption(flag(name), action="store_true", default=None, help=text)
            parser.addini(f"trtllm_{name}", text, "bool", None)
        else:
            group.addoption(flag(name), metavar=metavar, help=text)
            parser.addini(f"trtllm_{name}", text, default=None)
    # How `pytest-trtllm run` asks for the bundled suites alone.
    group.addoption("--trtllm-bundled", action="store_true", help=argparse.SUPPRESS)


def check_spelling(config: pytest.Config) -> None:
    """Raise UsageError for a misspelt setting of ours, of which pytest would only warn."""
    # pytest has no public way to list the unknown settings.
    for key in sorted(filter(_has_our_prefix, config._get_unknown_ini_keys())):
        from ..core.validation import nearest

        suggestion = nearest(key, (f"trtllm_{name}" for name in OPTIONS), 0)
        raise pytest.UsageError(
            f"{config.inipath or '-o'}: unknown setting {key!r}. Did you mean {suggestion!r}?"
        )


def _has_our_prefix(key: str) -> bool:
    """Return whether a key begins with trtllm or a typo of it, such as trtlm but not vllm."""
    words = re.split("[-_]", key.lower())
    prefixes = [words[0], "".join(words[:2])]
    is_typo = difflib.get_close_matches("trtllm", prefixes, cutoff=_PREFIX_LIKENESS)
    return key.lower().startswith("trtllm") or bool(is_typo)


def on_command_line(config: pytest.Config, *names: str) -> bool:
    """Return whether any of the named options was given as a flag, and not only as a setting."""
    return any(config.getoption(f"trtllm_{name}") is not None for name in names)


def value(config: pytest.Config, name: str, arguments: argparse.Namespace | None = None) -> Any:
    """Return an option's value from its flag, or else from its setting, or else None.

    A path is relative to where it was written, and a number is a float. `arguments` has the flags
    while pytest has yet to finish parsing them.
    """
    kind = OPTIONS[name].kind
    written = getattr(arguments or config.option, f"trtllm_{name}")
    base = config.invocation_params.dir
    if written == "":
        # Most likely a variable that is not set, and ignoring it would test something else.
        raise pytest.UsageError(f"{flag(name)} is empty; give it a value or leave it out")
    if written is None:
        written = _setting(config, name)
        if config.inipath:
            base = config.inipath.parent
    if written is None or written == "" or written is False:
        return None
    if kind == "path":
        return base / Path(written).expanduser()
    try:
        return float(written) if kind == "number" else written
    except ValueError:
        raise pytest.UsageError(f"{flag(name)} is {written!r}; give a number") from None


def _setting(config: pytest.Config, name: str) -> Any:
    """Return an option's raw value from pytest's config file or -o, or None if it is not set.

    An empty setting that describes the model is an error, unless `-o trtllm_NAME=` cleared it.
    """
    try:
        written = config.getini(f"trtllm_{name}")
    except (TypeError, ValueError) as error:
        kind = OPTIONS[name].kind
        raise pytest.UsageError(f"{error}; write trtllm_{name} as a {kind}, in quotes") from None
    is_cleared = f"trtllm_{name}=" in (config.known_args_namespace.override_ini or ())
    if written == "" and name in OF_THE_MODEL and not is_cleared:
        raise pytest.UsageError(
            f"{config.inipath}: trtllm_{name} is empty; give it a value or leave it out"
        )
    return written


def any_given(config: pytest.Config) -> bool:
    """Return whether any of our options is set, by a flag or a setting."""
    is_any_set = any(value(config, name) is not None for name in OPTIONS)
    return is_any_set or config.getoption("trtllm_bundled")
