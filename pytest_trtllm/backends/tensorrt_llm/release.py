"""The installed TensorRT-LLM release: where it keeps its classes, and which options they take."""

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
from ..standalone.llm_api import as_config_object

_PACKAGE = "tensorrt_llm"
# Any of these variables shows that this process runs inside a Slurm or MPI job.
_JOB_MARKERS = {"SLURM_NODELIST", "OMPI_NUM_APP_CTX", "PMIX_RANK", "PMI_RANK"}
# These are the variables that trtllm-llmapi-launch hides from its command.
_JOB_VARIABLE = re.compile(r"(OMPI|PMIX?|SLURM|MPI|UCX|I_MPI|HYDRA|KMP|MPICH|MV2|CRAY)_")
_READ_BYTES = 1 << 20
_DIGEST_LENGTH = 16


@dataclasses.dataclass(frozen=True, order=True)
class GpuModel:
    """A kind of GPU: its product name, and its compute capability, such as 90 for Hopper."""

    name: str
    sm: int


def leave_mpi_job() -> None:
    """Remove the Slurm and MPI variables from this process's environment, if it is inside a job.

    The worker calls this before it first imports the library. MPI would otherwise take it for one
    of that job's ranks, whereas the ranks that it starts are a job of their own.
    """
    if _JOB_MARKERS & os.environ.keys():
        for variable in list(filter(_JOB_VARIABLE.match, os.environ)):
            del os.environ[variable]


def module(name: str = "") -> Any:
    """Import and return `tensorrt_llm`, or its submodule `name`, with telemetry off by default."""
    # Both variables are read at import. A user's own values stand.
    os.environ.setdefault("TRTLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("TLLM_LOG_LEVEL", "WARNING")
    return import_module(f"{_PACKAGE}.{name}" if name else _PACKAGE)


def name() -> str:
    """Return the installed release's name for messages, such as "TensorRT-LLM 1.2.0"."""
    return f"TensorRT-LLM {module().__version__}"


def before(version: str) -> bool:
    """Return whether the installed TensorRT-LLM is older than `version`.

    This is for behaviour that cannot be detected from the library's names. A release candidate is
    older than its release, and "1.3.0.dev0" is older than every candidate.
    """
    return Version(module().__version__) < Version(version)


def versions() -> dict[str, str]:
    """Return the versions of tensorrt_llm and, if installed, tensorrt, torch and transformers."""
    installed = {"tensorrt_llm": module().__version__}
    for package in ("tensorrt", "torch", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            installed[package] = metadata.version(package)
    return installed


def build_digest() -> str:
    """Return a digest of TensorRT-LLM's code and libraries, to distinguish builds of one version.

    It reads their contents, so that every installation of one wheel has the same digest.
    """
    root, digest = Path(module().__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*")):
        if path.is_file() and (path.suffix == ".py" or ".so" in path.suffixes):
            digest.update(f"{path.relative_to(root)}\0{path.stat().st_size}\0".encode())
            with path.open("rb") as file:
                while chunk := file.read(_READ_BYTES):
                    digest.update(chunk)
    return digest.hexdigest()[:_DIGEST_LENGTH]


def llm_class(flow: str) -> Any:
    """Return the library's `LLM` class for a flow. Raise Unsupported if the release lacks it."""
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


def _args_class(flow: str) -> Any:
    """Return the library's pydantic model of the arguments that this flow's `LLM` takes."""
    llm_class(flow)  # This gives a clear error if the release lacks the flow.
    return getattr(module("llmapi.llm_args"), "TorchLlmArgs" if flow == "pytorch" else "TrtLlmArgs")


def field_names(config_class: Any) -> set[str]:
    """Return the public field names of a pydantic model or a dataclass; empty for other types."""
    if dataclasses.is_dataclass(config_class):
        names = {field.name for field in dataclasses.fields(config_class)}
    else:
        names = set(getattr(config_class, "model_fields", ()))
    return {name for name in names if not name.startswith("_")}


def pytorch_argument_names() -> set[str]:
    """Return the names of the `LLM` arguments that this release's PyTorch flow takes."""
    return field_names(_args_class("pytorch"))


def sampling_parameter_names() -> set[str]:
    """Return the names of the fields of this release's SamplingParams."""
    return field_names(module().SamplingParams)


def as_library_arguments(flow: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return plain `LLM` arguments with mappings turned into config objects where that is needed.

    Raise Unsupported for an option or a nested key that this release lacks, and ConfigError for a
    value that one of those objects refuses.
    """
    args_class = _args_class(flow)
    # The library still takes some options that it has removed, and checks their values itself.
    removed = set(getattr(module("llmapi.llm"), "TORCH_LLMARGS_REMOVED_ARGS", ()))
    _require_known_keys(arguments, field_names(args_class) | removed, f"the {flow} flow's option ")
    converted = {}
    for key, value in arguments.items():
        try:
            converted[key] = as_config_object(key, value, _check_nested_keys)
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise ConfigError(
                f"{name()} refuses the option {key}: {error}\nCorrect it in the options"
            ) from error
        if isinstance(converted[key], dict) and key not in ("speculative_config", *removed):
            _check_nested_keys(key, value, *_types_in(args_class.model_fields[key].annotation))
    return converted


def _require_known_keys(values: Mapping[str, Any], known: set[str], prefix: str) -> None:
    """Raise Unsupported for a key that is not `known`. The message names it after `prefix`."""
    for key in values:
        if key not in known:
            raise Unsupported(
                f"{name()} lacks {prefix}{key}. Leave it out, or use a release that has it. "
                f"{check.suggestion(key, known)}"
            )


def _check_nested_keys(option: str, values: Mapping[str, Any], *config_classes: Any) -> None:
    """Raise Unsupported if the option's mapping has a key that is no field of any of the classes.

    Such a key would be dropped silently. A class that forbids unknown keys is left to report them.
    """
    forbids_unknown = any(
        getattr(config_class, "model_config", {}).get("extra") == "forbid"
        for config_class in config_classes
    )
    known = {field for config_class in config_classes for field in field_names(config_class)}
    if known and not forbids_unknown:
        _require_known_keys(values, known, f"the option {option}.")


def _types_in(annotation: Any) -> Iterator[Any]:
    """Yield a type annotation and, recursively, each type inside it, such as a union's members."""
    yield annotation
    for member in get_args(annotation):
        yield from _types_in(member)


def gpu_models(gpus: Sequence[Gpu]) -> list[GpuModel]:
    """Return the distinct kinds among the leased `gpus`, sorted.

    Under a launcher none are leased, so this is the kind of torch's current device, if it has one.
    """
    import torch

    if gpus or not torch.cuda.is_available():
        return sorted({GpuModel(gpu.name, gpu.sm) for gpu in gpus})
    major, minor = torch.cuda.get_device_capability()
    return [GpuModel(torch.cuda.get_device_name(), 10 * major + minor)]


def device_name(gpus: Sequence[Gpu]) -> str:
    """Return the names of the kinds of GPU in use, separated by commas, or "cpu" without any."""
    return ", ".join(model.name for model in gpu_models(gpus)) or "cpu"


@contextmanager
def as_engine_errors(action: str, known_issues: Sequence[str] = ()) -> Iterator[None]:
    """Turn whatever the library raises in the block, bare assertions included, into EngineError.

    The message says that it failed to do `action`, and lists the `known_issues`.
    """
    try:
        yield
    except TrtllmError:
        raise
    except Exception as error:
        lines = [
            f"{name()} failed to {action}: {type(error).__name__}: {error}",
            *known_issues,
            "Set TLLM_LOG_LEVEL=INFO to see more of its log",
        ]
        raise EngineError("\n".join(lines)) from error
