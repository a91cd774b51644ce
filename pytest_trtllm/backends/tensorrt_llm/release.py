"""The installed release: where it keeps its classes, and which names they take."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, get_args

from packaging.version import Version

from ...core import validation as check
from ...core.deployment import Gpu
from ...core.errors import ConfigError, EngineError, TrtllmError, Unsupported
from ..standalone.llm_api import built

_PACKAGE = "tensorrt_llm"
# Inside a job, MPI would take this process for one of its ranks. These are the variables that
# trtllm-llmapi-launch hides from its command.
_IN_A_JOB = {"SLURM_NODELIST", "OMPI_NUM_APP_CTX", "PMIX_RANK", "PMI_RANK"}
_OF_THE_JOB = re.compile(r"(OMPI|PMIX?|SLURM|MPI|UCX|I_MPI|HYDRA|KMP|MPICH|MV2|CRAY)_")


def leave_job() -> None:
    """For the worker, before the first import. The ranks that it starts are a job of their own."""
    if _IN_A_JOB & os.environ.keys():
        for variable in list(filter(_OF_THE_JOB.match, os.environ)):
            del os.environ[variable]


def module(name: str = "") -> Any:
    # Both are read at import. A user's own values stand.
    os.environ.setdefault("TRTLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("TLLM_LOG_LEVEL", "WARNING")
    return import_module(f"{_PACKAGE}.{name}" if name else _PACKAGE)


def name() -> str:
    return f"TensorRT-LLM {module().__version__}"


def before(version: str) -> bool:
    """Return whether the installed release is older, for behaviour that no name reveals.

    A release candidate is older than its release, and "1.3.0.dev0" is older than every candidate.
    """
    return Version(module().__version__) < Version(version)


def versions() -> dict[str, str]:
    found = {"tensorrt_llm": module().__version__}
    for package in ("tensorrt", "torch", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def build_digest() -> str:
    """Return a digest of the package's code and libraries, which tells builds of one version apart.

    It reads their contents, so that every installation of one wheel has the same digest.
    """
    root, digest = Path(module().__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*")):
        if path.is_file() and (path.suffix == ".py" or ".so" in path.suffixes):
            digest.update(f"{path.relative_to(root)}\0{path.stat().st_size}\0".encode())
            with path.open("rb") as file:
                while chunk := file.read(1 << 20):
                    digest.update(chunk)
    return digest.hexdigest()[:16]


def llm_class(flow: str) -> Any:
    if flow == "pytorch":
        return module().LLM
    try:
        return module("_tensorrt_engine").LLM
    except ModuleNotFoundError as error:
        if error.name != f"{_PACKAGE}._tensorrt_engine":
            raise
        raise Unsupported(
            f"{name()} has no engine flow, which ended with 1.2. Set flow to 'pytorch' and give "
            "a Hugging Face checkpoint, or point --trtllm-launcher at a Python with 1.2 or older"
        ) from None


def args_class(flow: str) -> Any:
    llm_class(flow)
    return getattr(module("llmapi.llm_args"), "TorchLlmArgs" if flow == "pytorch" else "TrtLlmArgs")


def field_names(kind: Any) -> set[str]:
    """The keywords of a pydantic model or a dataclass. None for any other type."""
    if dataclasses.is_dataclass(kind):
        names = {field.name for field in dataclasses.fields(kind)}
    else:
        names = set(getattr(kind, "model_fields", ()))
    return {name for name in names if not name.startswith("_")}


def torch_fields() -> set[str]:
    return field_names(args_class("pytorch"))


def sampling_fields() -> set[str]:
    return field_names(module().SamplingParams)


def constructed(flow: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Plain keyword arguments as the release's objects. A name that it lacks is an error."""
    kind = args_class(flow)
    # The library still takes some options that it has removed, and checks their values itself.
    removed = set(getattr(module("llmapi.llm"), "TORCH_LLMARGS_REMOVED_ARGS", ()))
    _require(arguments, field_names(kind) | removed, f"the {flow} flow's option ")
    made = {}
    for key, value in arguments.items():
        try:
            made[key] = built(key, value, _check_keys)
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise ConfigError(
                f"{name()} refuses the option {key}: {error}\nCorrect it in the options"
            ) from error
        if isinstance(made[key], dict) and key not in ("speculative_config", *removed):
            _check_keys(key, value, *_members(kind.model_fields[key].annotation))
    return made


def _require(values: Mapping[str, Any], known: set[str], what: str) -> None:
    for key in values:
        if key not in known:
            raise Unsupported(
                f"{name()} lacks {what}{key}. Leave it out, or use a release that has it. "
                f"{check.suggestion(key, known)}"
            )


def _check_keys(key: str, values: Mapping[str, Any], *kinds: Any) -> None:
    """A model that forbids unknown keys reports them itself. The others would drop them."""
    strict = any(getattr(kind, "model_config", {}).get("extra") == "forbid" for kind in kinds)
    known = {field for kind in kinds for field in field_names(kind)}
    if known and not strict:
        _require(values, known, f"the option {key}.")


def _members(annotation: Any) -> Iterator[Any]:
    yield annotation
    for member in get_args(annotation):
        yield from _members(member)


def devices(gpus: Sequence[Gpu]) -> list[tuple[str, int]]:
    """The name and architecture of each kind of GPU. Under a launcher only torch knows them."""
    import torch

    if gpus or not torch.cuda.is_available():
        return sorted({(gpu.name, gpu.sm) for gpu in gpus})
    major, minor = torch.cuda.get_device_capability()
    return [(torch.cuda.get_device_name(), 10 * major + minor)]


def device_name(gpus: Sequence[Gpu]) -> str:
    return ", ".join(name for name, _ in devices(gpus)) or "cpu"


@contextmanager
def failures(doing: str, known_issues: Sequence[str] = ()) -> Iterator[None]:
    """Turn whatever the library raises, bare assertions included, into an EngineError."""
    try:
        yield
    except TrtllmError:
        raise
    except Exception as error:
        lines = [
            f"{name()} failed to {doing}: {type(error).__name__}: {error}",
            *known_issues,
            "Set TLLM_LOG_LEVEL=INFO to see more of its log",
        ]
        raise EngineError("\n".join(lines)) from error
