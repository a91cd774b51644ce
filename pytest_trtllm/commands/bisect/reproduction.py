"""A stand-alone script that shows a failure: our own source, and everything else as literals."""

from __future__ import annotations

import ast
import pprint
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ...core.capabilities import Capabilities
from ...core.deployment import Deployment
from ...core.errors import Unsupported
from ...core.llm import EngineInfo
from ...core.sealing import seal, secret_of_file
from ...formats.text import read_json_object
from ...gates.distance import TOP_K
from ...report.redaction import HIDDEN, redacted
from ...report.results import plain
from ...runner.provenance import without_secrets
from ...store.bundled import PACKAGE
from ...store.engines import MANIFEST
from .evidence import Evidence

# The rest of a cached engine's recipe are the arguments that built it.
_NOT_ARGUMENTS = ("versions", "sm", "backend", "source")
_HEAD = '''"""Reproduces the accuracy regression in ABOUT with the engine alone.

    python {{this file}} [{argument}]

Exits with 1 while the fault is there, 0 once it is fixed, and 2 if it could not tell.
CALLS are the batches to send, in order. Expected logprobs are by token id, the best first.
"""
'''
_LOGGED_CALLS = """
def logged_calls() -> Any:
    \"\"\"Return the batches, which hold logged prompts and so can only be read with the LOG.\"\"\"
    return ast.literal_eval(unseal(secret_of_file(LOG["path"], LOG["bytes"]), CALLS))
"""
_MAIN = """
def main() -> int:
    settings = {{**ENGINE, **dict(zip([{argument!r}], sys.argv[1:], strict=False))}}
    try:
        calls = {calls}
        with engine(settings) as generate:
            pairs = [pair for call in calls for pair in zip(call, generate(call), strict=True)]
        status, text = verdict(CHECK, pairs)
    except Exception:
        traceback.print_exc()
        return 2
    print(text.encode("ascii", "backslashreplace").decode())
    return status


if __name__ == "__main__":
    sys.exit(main())
"""


def script_of(
    deployment: Deployment,
    info: EngineInfo,
    evidence: Evidence,
    about: Sequence[str],
    request_log: Path | None = None,
) -> str:
    """Return the script for a `deployment` as it was loaded.

    If the prompts come from a `request_log`, the script needs that file to read them. Raise
    Unsupported where the engine alone cannot show the failure.
    """
    logprobs = {"top-k": TOP_K, "chosen": 1}.get(evidence.check["evidence"])
    runner = Capabilities.of(deployment.spec).standalone
    if runner == "llm_api":
        engine = _library(deployment, info) | {"logprobs": logprobs}
    elif runner == "plain_transformers":
        engine = _transformers(deployment, info, evidence)
    elif runner == "server":
        text = evidence.check["evidence"] == "text"
        engine = _server(deployment, info) | {"logprobs": logprobs, "text": text}
    else:
        raise Unsupported(f"there is none for the backend {info.backend}")
    versions = ", ".join(f"{name} {version}" for name, version in info.versions.items())
    about = [redacted(line) for line in (*about, f"on {info.device}, with {versions}")]
    values = {"ABOUT": about, "ENGINE": engine, "CHECK": evidence.check}
    if request_log:
        if not request_log.is_file():
            raise Unsupported(f"it would need the request log {request_log}, which is not a file")
        values["LOG"] = {"path": str(request_log.resolve()), "bytes": request_log.stat().st_size}
    return _source(runner, values, evidence)


def _source(runner: str, values: Mapping[str, Any], evidence: Evidence) -> str:
    files = [f"backends/standalone/{runner}.py", "gates/distance.py", "commands/bisect/replay.py"]
    imports = {"import sys", "import traceback"}
    if log := values.get("LOG"):
        files.append("core/sealing.py")
        imports.add("import ast")
    parts = [_split(PACKAGE / name) for name in files]
    imports.update(*(part_imports for part_imports, _ in parts))
    argument = "url" if "url" in values["ENGINE"] else "model"
    literal = partial(pprint.pformat, width=100, sort_dicts=False)
    batches = "".join(
        "    [\n" + "".join(f"        {request!r},\n" for request in call) + "    ],\n"
        for call in evidence.calls
    )
    calls = f"CALLS = [\n{batches}]\n"
    if log:
        sealed = seal(secret_of_file(log["path"], log["bytes"]), f"[\n{batches}]")
        calls = f"CALLS = {sealed!r}\n\n{_LOGGED_CALLS}"
    lines = (
        _HEAD.format(argument=argument.upper()),
        # So `from __future__` comes first.
        *sorted(imports),
        "",
        *(f"{name} = {literal(plain(value))}\n" for name, value in values.items()),
        *(body for _, body in parts),
        calls,
        _MAIN.format(argument=argument, calls="logged_calls()" if log else "CALLS"),
    )
    return "\n".join(lines)


def _split(path: Path) -> tuple[set[str], str]:
    """A module's imports from outside our package, and what follows its imports."""
    source = path.read_text(encoding="utf-8")
    found = [n for n in ast.parse(source).body if isinstance(n, ast.Import | ast.ImportFrom)]
    outside = {ast.unparse(node) for node in found if not getattr(node, "level", 0)}
    return outside, "\n".join(source.split("\n")[found[-1].end_lineno :])


def _files(deployment: Deployment) -> dict[str, Any]:
    return {
        "model": deployment.weights_dir,
        "tokenizer": deployment.tokenizer_dir,
        "forced": list(deployment.shape.forced_start),
    }


def _library(deployment: Deployment, info: EngineInfo) -> dict[str, Any]:
    if deployment.shape.encoder_decoder and deployment.spec.flow == "engine":
        raise Unsupported("an encoder-decoder engine does not run through the LLM API")
    arguments = {name: v for name, v in info.settings.items() if name not in ("flow", "sampler")}
    if deployment.engine_dir:
        # Built anew, so that a mended builder shows.
        recipe = read_json_object(Path(deployment.engine_dir, MANIFEST))["recipe"]
        arguments |= {name: value for name, value in recipe.items() if name not in _NOT_ARGUMENTS}
    return {
        **_files(deployment),
        "flow": info.settings["flow"],
        "end_id": next(iter(info.end_ids), None),
        "arguments": _shown(without_secrets(arguments)),
    }


def _shown(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _shown(value) if isinstance(value, dict) else value
        for name, value in values.items()
        if value != HIDDEN
    }


def _transformers(deployment: Deployment, info: EngineInfo, evidence: Evidence) -> dict[str, Any]:
    spec = deployment.spec
    ours = [f"the option {n}" for n in spec.options if n not in ("attention", "threads", "tf32")]
    ours += ["tp or pp"] if spec.world_size > 1 else []
    ours += ["adapters"] if any("adapter" in e for call in evidence.calls for e in call) else []
    if ours:
        raise Unsupported(f"the failure needs {' and '.join(ours)}, which plain transformers lacks")
    return {
        **_files(deployment),
        # Our quantisation is in the prepared weights.
        "model": deployment.engine_dir or deployment.weights_dir,
        "trust_remote_code": spec.trust_remote_code,
        "encoder_decoder": deployment.shape.encoder_decoder,
        "device": "cpu" if info.device == "cpu" else "cuda",
        "dtype": info.precision.dtype,
        "tf32": info.precision.tf32,
        "attention": info.settings["attention"],
        "max_batch_size": info.max_batch_size,
        "end_ids": info.end_ids,
    }


def _server(deployment: Deployment, info: EngineInfo) -> dict[str, Any]:
    spec = deployment.spec
    started = {"started_by": without_secrets(spec.server)} if spec.server else {}
    return {
        "url": spec.url and redacted(spec.url),
        **started,
        "dialect": info.settings["server"],
        "served_model": info.settings["served_model"],
        "api_key_env": spec.options.get("api_key_env") or "TRTLLM_TEST_API_KEY",
        "concurrency": spec.options.get("concurrency") or info.max_batch_size or 64,
    }
