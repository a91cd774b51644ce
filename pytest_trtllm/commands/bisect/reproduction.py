"""Writes a stand-alone script that shows a failure.

Its code is copied from our own modules. Everything from the user or the engine is a Python literal.
"""

from __future__ import annotations

import ast
import pprint
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...core.capabilities import Capabilities
from ...core.credentials import MASK
from ...core.deployment import Deployment
from ...core.errors import Unsupported
from ...core.frozen import plain
from ...core.llm import EngineInfo
from ...core.sealing import seal, secret_of_file
from ...formats.text import read_json_object
from ...gates.distance import TOP_K
from ...report.redaction import redacted, without_secrets
from ...store.bundled import PACKAGE
from ...store.engines import MANIFEST
from .evidence import Evidence

# The rest of a cached engine's recipe are the arguments that built it.
_NOT_BUILD_ARGUMENTS = ("versions", "sm", "backend", "source")
_HEAD = '''"""Reproduces the accuracy regression in ABOUT with the engine alone.

    python {{this file}} [{argument}]

Exits with 1 while the fault is there, 0 once it is fixed, and 2 if that is unknown.
CALLS are the batches to send, in order. Expected logprobs are by token id, the best first.
"""
'''
_LOGGED_CALLS = """
def logged_calls() -> Any:
    \"\"\"Return the batches, which contain logged prompts and can only be read with the LOG.\"\"\"
    return ast.literal_eval(unseal(secret_of_file(LOG["path"], LOG["bytes"]), CALLS))
"""
_MAIN = """
def main() -> int:
    \"\"\"Send the batches to the engine, print the verdict, and return a status.\"\"\"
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


def build_script(
    deployment: Deployment,
    info: EngineInfo,
    evidence: Evidence,
    about: Sequence[str],
    request_log: Path | None = None,
) -> str:
    """Return the source of a script that shows the `evidence` on this deployment's engine alone.

    `about` has lines that describe the failure. If the prompts come from a `request_log`, they are
    encrypted, and the script needs that file to read them. Raises Unsupported where the engine
    alone cannot show the failure.
    """
    logprobs = {"top-k": TOP_K, "chosen": 1}.get(evidence.check["evidence"])
    engine_module = Capabilities.of(deployment.spec).standalone
    if engine_module == "llm_api":
        engine = _llm_api_settings(deployment, info) | {"logprobs": logprobs}
    elif engine_module == "plain_transformers":
        engine = _transformers_settings(deployment, info, evidence)
    elif engine_module == "server":
        compares_text = evidence.check["evidence"] == "text"
        engine = _server_settings(deployment, info) | {"logprobs": logprobs, "text": compares_text}
    else:
        raise Unsupported(f"there is none for the backend {info.backend}")
    versions = ", ".join(f"{name} {version}" for name, version in info.versions.items())
    about = [redacted(line) for line in (*about, f"on {info.device}, with {versions}")]
    constants = {"ABOUT": about, "ENGINE": engine, "CHECK": evidence.check}
    if request_log:
        if not request_log.is_file():
            raise Unsupported(f"it would need the request log {request_log}, which is not a file")
        constants["LOG"] = {"path": str(request_log.resolve()), "bytes": request_log.stat().st_size}
    return _assemble_source(engine_module, constants, evidence)


def _assemble_source(engine_module: str, constants: Mapping[str, Any], evidence: Evidence) -> str:
    """Return a script's source: imports, the constants, our embedded modules, batches and main.

    `engine_module` names the module in backends/standalone that drives the engine.
    """
    files = [
        f"backends/standalone/{engine_module}.py",
        "gates/distance.py",
        "commands/bisect/replay.py",
    ]
    imports = {"import sys", "import traceback"}
    log = constants.get("LOG")
    if log:
        files.append("core/sealing.py")
        imports.add("import ast")
    bodies = []
    for name in files:
        module_imports, body = _split_imports(PACKAGE / name)
        imports.update(module_imports)
        bodies.append(body)

    batches = "".join(
        "    [\n" + "".join(f"        {request!r},\n" for request in call) + "    ],\n"
        for call in evidence.calls
    )
    calls = f"CALLS = [\n{batches}]\n"
    if log:
        sealed = seal(secret_of_file(log["path"], log["bytes"]), f"[\n{batches}]")
        calls = f"CALLS = {sealed!r}\n\n{_LOGGED_CALLS}"
    assignments = [
        f"{name} = {pprint.pformat(plain(value), width=100, sort_dicts=False)}\n"
        for name, value in constants.items()
    ]
    argument = "url" if "url" in constants["ENGINE"] else "model"
    sections = (
        _HEAD.format(argument=argument.upper()),
        # Sorting puts `from __future__` first.
        *sorted(imports),
        "",
        *assignments,
        *bodies,
        calls,
        _MAIN.format(argument=argument, calls="logged_calls()" if log else "CALLS"),
    )
    return "\n".join(sections)


def _split_imports(path: Path) -> tuple[set[str], str]:
    """Return a module's imports from outside our package, and its source after the last import."""
    source = path.read_text(encoding="utf-8")
    imports = [
        node for node in ast.parse(source).body if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    absolute_imports = {ast.unparse(node) for node in imports if not getattr(node, "level", 0)}
    return absolute_imports, "\n".join(source.split("\n")[imports[-1].end_lineno :])


def _model_settings(deployment: Deployment) -> dict[str, Any]:
    """Return a script's settings for the weights, the tokenizer and any forced first tokens."""
    return {
        "model": deployment.weights_dir,
        "tokenizer": deployment.tokenizer_dir,
        "forced": list(deployment.shape.forced_start),
    }


def _llm_api_settings(deployment: Deployment, info: EngineInfo) -> dict[str, Any]:
    """Return the settings with which a script loads the same engine by TensorRT-LLM's LLM API."""
    if deployment.shape.encoder_decoder and deployment.spec.flow == "engine":
        raise Unsupported("an encoder-decoder engine does not run through the LLM API")
    arguments = {
        name: value for name, value in info.settings.items() if name not in ("flow", "sampler")
    }
    if deployment.engine_dir:
        # The script builds the engine again, so that a fix in the builder shows.
        recipe = read_json_object(Path(deployment.engine_dir, MANIFEST))["recipe"]
        arguments |= {
            name: value for name, value in recipe.items() if name not in _NOT_BUILD_ARGUMENTS
        }
    return {
        **_model_settings(deployment),
        "flow": info.settings["flow"],
        "end_id": next(iter(info.end_ids), None),
        "arguments": _drop_masked(without_secrets(arguments)),
    }


def _drop_masked(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of nested settings without the entries whose values were masked as secrets."""
    return {
        name: _drop_masked(value) if isinstance(value, dict) else value
        for name, value in values.items()
        if value != MASK
    }


def _transformers_settings(
    deployment: Deployment, info: EngineInfo, evidence: Evidence
) -> dict[str, Any]:
    """Return the settings with which a script runs the model in plain transformers.

    Raises Unsupported if the failure needs a feature that only our embedded engine has.
    """
    spec = deployment.spec
    portable_options = ("attention", "threads", "tf32")
    embedded_only = [f"the option {name}" for name in spec.options if name not in portable_options]
    if spec.world_size > 1:
        embedded_only.append("tp or pp")
    if any("adapter" in request for call in evidence.calls for request in call):
        embedded_only.append("adapters")
    if embedded_only:
        raise Unsupported(
            f"the failure needs {' and '.join(embedded_only)}, which plain transformers lacks"
        )
    return {
        **_model_settings(deployment),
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


def _server_settings(deployment: Deployment, info: EngineInfo) -> dict[str, Any]:
    """Return the settings with which a script reaches the same server, without any secret."""
    spec = deployment.spec
    start_command = {"started_by": without_secrets(spec.server)} if spec.server else {}
    return {
        "url": redacted(spec.url) if spec.url else spec.url,
        **start_command,
        "dialect": info.settings["server"],
        "served_model": info.settings["served_model"],
        "api_key_env": spec.options.get("api_key_env") or "TRTLLM_TEST_API_KEY",
        "concurrency": spec.options.get("concurrency") or info.max_batch_size or 64,
    }
