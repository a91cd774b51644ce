"""Finds out which server this is, whether it runs what the spec declares, and what it supports."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...core import validation as check
from ...core.deployment import Deployment
from ...core.errors import ConfigError, Unsupported
from ...core.frozen import FrozenMap, changed_fields
from ...core.llm import EngineInfo
from ...core.spec import LIMITS, LLMSpec, section
from . import load_rounding
from .client import Client, NotFound, Refused
from .configuration import assumptions, contradictions, precision_of
from .dialect import Dialect, ServerLimits
from .image_chats import image_limit
from .llama_cpp import LlamaCpp
from .options import ServerOptions
from .sglang import SGLang
from .transcription import Transcriptions, VllmTranscriptions
from .trtllm import TrtllmServe
from .vllm import VLLM

# The dialects, by the owner that each server names for its models in /v1/models.
_DIALECTS = {"tensorrt_llm": TrtllmServe, "vllm": VLLM, "sglang": SGLang, "llamacpp": LlamaCpp}
# The fields of a spec that are recorded as the server's declared settings.
_DECLARED_FIELDS = ("flow", "device", "tp", "pp", "ep", *LIMITS)
_DEFAULT_CONCURRENCY = 64
# A server may have thousands of slots. Each request in flight takes a thread and four open files,
# of which a process often may have only 1,024.
_MAX_SLOTS_FILLED = 128
_UNKNOWN_BLOCK_SIZE = (
    "the server does not report the size of its cache blocks; state it in the option "
    "kv_cache_config.tokens_per_block"
)


def is_ready(client: Client) -> bool:
    """Return whether a starting server answers yet, on /v1/models or, without that, on /health."""
    try:
        return client.answers("/v1/models")
    except NotFound:
        pass
    try:
        return client.answers("/health")
    except NotFound:
        raise
    except Refused:
        # A disaggregated trtllm-serve answers with an error until its workers have joined.
        return False


def model_card(client: Client, served_model: str | None) -> Mapping[str, Any]:
    """Return the entry in /v1/models for `served_model`, or if that is None for the only model.

    Raise ConfigError if the server has no such model, or several to choose from.
    """
    try:
        cards = {card["id"]: card for card in client.get("/v1/models")["data"]}
    except NotFound:
        return _substitute_card(client, served_model)
    name = served_model
    # vLLM lists adapters too, each with a parent.
    base_models = [model for model, card in cards.items() if not card.get("parent")]
    if name is None and len(base_models) == 1:
        [name] = base_models
    if name not in cards:
        problem = f"has no model {name!r}" if name else f"has {len(cards)} models"
        hint = client.redact(check.suggestion(name, cards))
        raise ConfigError(f"{client.url} {problem}; set the option served_model. {hint}")
    return cards[name]


def _substitute_card(client: Client, served_model: str | None) -> Mapping[str, Any]:
    """Make up a model's entry for a server without /v1/models, as `trtllm-serve disaggregated` is.

    Raise ConfigError if `served_model` is None, as nothing else then names the model.
    """
    if served_model is None:
        raise ConfigError(
            f"{client.url} has no /v1/models. Check the url; if it is right, set the "
            "option served_model to the model's name on that server"
        )
    card = {"id": served_model}
    # The cluster's description is an empty object unless workers join by themselves.
    if client.optional_json("/version") and client.optional_text("/cluster_info"):
        card["owned_by"] = "tensorrt_llm"
    return card


def dialect_class(card: Mapping[str, Any], deployment: Deployment) -> type[Dialect]:
    """Return the dialect of the server with this entry in /v1/models; the plain one if unknown."""
    dialect = _DIALECTS.get(card.get("owned_by", ""), Dialect)
    if deployment.shape.takes_audio:
        return VllmTranscriptions if dialect is VLLM else Transcriptions
    return dialect


def verify_declaration(deployment: Deployment, dialect: Dialect) -> None:
    """Raise ConfigError if the server reports a configuration that contradicts the spec.

    The verdict would otherwise be filed under a configuration that was not tested.
    """
    client = dialect.client
    if problems := contradictions(deployment, dialect.report):
        raise ConfigError(
            f"the {dialect.name} server at {client.url} does not run the declared "
            f"configuration: {client.redact('; '.join(problems))}. Declare what the "
            "server runs in the row or the marker, or start the server as declared"
        )


def probe_server(deployment: Deployment, dialect: Dialect, options: ServerOptions) -> EngineInfo:
    """Send the server a few small requests, and return its features, limits and precision.

    Raise ConfigError or Unsupported if the spec asks for more than the server has.
    """
    spec, client = deployment.spec, dialect.client
    limits = _effective_limits(spec, dialect.limits)
    if not deployment.pooling:
        dialect.probe(limits.max_seq_len, limits.tokens_per_block or 0)
    if spec.lora and "adapter" not in dialect.features:
        flag = dialect.flags.get("adapter")
        advice = f"start it with {flag}, or leave lora out" if flag else "leave it out"
        raise Unsupported(f"this {dialect.name} server cannot be given lora; {advice}")
    block_size_known = bool(limits.tokens_per_block) or not dialect.paged
    # No batch can be larger than the number of requests that we have in flight.
    slots = min(limits.max_batch_size or _DEFAULT_CONCURRENCY, _MAX_SLOTS_FILLED)
    in_flight = options.concurrency or spec.max_batch_size or slots
    may_limit_images = deployment.shape.takes_images and isinstance(dialect, VLLM)
    info = EngineInfo(
        backend="openai",
        device=f"{dialect.name} server" + (f" at {client.url}" if spec.url else ""),
        precision=precision_of(deployment, dialect.report),
        features=tuple(sorted(dialect.features)),
        max_logprobs=dialect.max_logprobs,
        max_scored_tokens=dialect.max_scored_tokens,
        end_ids=deployment.shape.end_ids,
        tokens_per_block=limits.tokens_per_block or EngineInfo.tokens_per_block,
        block_size_known=block_size_known,
        max_batch_size=min(in_flight, limits.max_batch_size or in_flight),
        max_seq_len=limits.max_seq_len,
        kv_cache_tokens=limits.kv_cache_tokens,
        versions=FrozenMap({dialect.name: client.redact(str(dialect.version))}),
        settings=FrozenMap(_provenance_settings(spec, dialect)),
        notes=dialect.notes if block_size_known else (_UNKNOWN_BLOCK_SIZE, *dialect.notes),
        adjustments=assumptions(deployment, dialect.report),
        flags=FrozenMap(dialect.flags),
        ignores_exif=dialect.ignores_exif,
        ignores_alpha=dialect.ignores_alpha,
        max_images=image_limit(client, dialect.card["id"]) if may_limit_images else None,
    )
    loaded_path = dialect.card.get("root") if isinstance(dialect, VLLM) else None
    return load_rounding.with_server_rounding(info, deployment, loaded_path)


def _effective_limits(spec: LLMSpec, reported: ServerLimits) -> ServerLimits:
    """Return the limits to plan with: each one as the spec declares it, else as the server reports.

    Raise ConfigError if the spec declares a higher limit or another block size than the server's.
    """
    limits = ServerLimits(**{name: int(value) for name, value in vars(reported).items() if value})
    for name in ("max_seq_len", "max_batch_size"):
        declared, available = getattr(spec, name), getattr(limits, name)
        if not declared:
            continue
        if available is not None and declared > available:
            raise ConfigError(
                f"{name} is {declared}, but the server has {available}; "
                "lower it, or start the server with more"
            )
        setattr(limits, name, declared)
    if limits.usable_seq_len:
        limits.max_seq_len = min(limits.usable_seq_len, limits.max_seq_len or limits.usable_seq_len)
    declared_block = section(spec, "kv_cache_config").get("tokens_per_block")
    if limits.tokens_per_block is None:
        limits.tokens_per_block = declared_block
    elif declared_block not in (None, limits.tokens_per_block):
        raise ConfigError(
            f"kv_cache_config.tokens_per_block is {declared_block}, but the server has "
            f"{limits.tokens_per_block}; correct it, or start the server with that size"
        )
    return limits


def _provenance_settings(spec: LLMSpec, dialect: Dialect) -> dict[str, Any]:
    """Return the settings that a result records of a server.

    They are the declared layout and limits, the kind of server and whether it is disaggregated, its
    name for the model, the settings that it reported itself, and with LoRA its number of
    adapter slots.
    """
    settings = {
        name: value for name, value in changed_fields(spec).items() if name in _DECLARED_FIELDS
    }
    settings["server"] = dialect.name
    settings["served_model"] = dialect.client.redact(dialect.card["id"])
    if dialect.is_disaggregated:
        settings["disaggregated"] = True
    if names := sorted(dialect.report.keys() - {"checkpoint"}):
        values = (dialect.report[name].value or "none" for name in names)
        settings["reported_by_server"] = dict(zip(names, values, strict=True))
    if spec.lora:
        settings |= dialect.lora_settings()
    return settings
