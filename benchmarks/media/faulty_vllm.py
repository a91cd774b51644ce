"""Faults to plant in a running vLLM, which `POST /fault?name=aliasing` switches between.

vllm serve MODEL --middleware benchmarks.media.faulty_vllm.planting
  --worker-extension-cls benchmarks.media.faulty_vllm.Worker

Each fault is a function that returns a patch. With the name `none`, the server is unchanged.
An embedding model or a reranker also needs --enforce-eager, or vLLM may compile what is patched.
"""

import io
from contextlib import ExitStack
from pkgutil import resolve_name
from unittest.mock import patch

import numpy as np
import soundfile
import torch

from . import faulty_images

_LOAD_AUDIO = "vllm.entrypoints.speech_to_text.base.serving.load_audio"
_POOLER = "vllm.model_executor.layers.pooler"
_RATE = 16_000
# The patch that is in force in this process, which is the HTTP server's or the worker's.
_planted = ExitStack()


def _misreading(change):
    """Return a patch under which vLLM hears `change(samples, rate)`, a pair like its arguments."""
    load_audio = resolve_name(_LOAD_AUDIO)

    def load(buffer, **options):
        samples, rate = change(*soundfile.read(buffer, dtype="float32", always_2d=True))
        soundfile.write(changed := io.BytesIO(), samples, rate, "FLOAT", format="WAV")
        changed.seek(0)
        return load_audio(changed, **options)

    return patch(_LOAD_AUDIO, load)


def _interpolated(samples, rate):
    """Return the clip at Whisper's sample rate, with no low-pass filter."""
    frames = np.arange(len(samples))
    return np.interp(np.arange(0, len(frames), rate / _RATE), frames, samples.mean(axis=1)), _RATE


def _by_soxr(samples, rate):
    """Return the clip at Whisper's sample rate, as librosa would resample it."""
    import soxr

    return soxr.resample(samples, rate, _RATE), _RATE


def _stale_cache():
    """Return a patch under which every request gets the first one's clip."""
    clips = {}
    return _misreading(lambda *clip: clips.setdefault("first", clip))


def _mel_filters(norm, scale):
    """Return a patch that gives the mel filters this normalisation and frequency scale."""
    from transformers import WhisperFeatureExtractor
    from transformers.audio_utils import mel_filter_bank

    filters = mel_filter_bank(201, 80, 0.0, _RATE / 2, _RATE, norm, scale)
    # A property of the class comes before the attribute of each extractor.
    stand_in = property(lambda _: filters, lambda *_: None)
    return patch.object(WhisperFeatureExtractor, "mel_filters", stand_in, create=True)


def _scaled(model, name, columns=None, factor=1.25):
    """Return a patch that scales the first `columns` of the weight whose name ends with `name`."""
    [weight] = [weight for path, weight in model.named_parameters() if path.endswith(name)]
    damaged = weight.data.clone()
    damaged[:, :columns] *= factor
    return faulty_images.changed_weights([(weight, damaged)])


def _changed_result(method, change):
    """Return a patch that passes the result of a pooler's method through `change`."""
    original = resolve_name(f"{_POOLER}.{method}")
    return patch(f"{_POOLER}.{method}", lambda *arguments: change(original(*arguments)))


def _cls_pooling(_):
    """Return a patch under which mean pooling takes the first token."""
    methods = resolve_name(f"{_POOLER}.seqwise.methods")
    return patch.object(methods.MeanPool, "forward", methods.CLSPool.forward)


# These are healthy, and must pass.
AUDIO_VARIANTS = {"soxr resampling": lambda: _misreading(_by_soxr)}
VARIANTS = AUDIO_VARIANTS | faulty_images.VARIANTS
_READING_FAULTS = {
    "wrong-sample-rate": lambda: _misreading(lambda samples, _: (samples, _RATE)),
    "aliasing": lambda: _misreading(_interpolated),
    "dropped-channel": lambda: _misreading(lambda samples, rate: (samples[:, :1], rate)),
    "cut-audio": lambda: _misreading(lambda samples, rate: (samples[: 20 * rate], rate)),
    "stale-audio-cache": _stale_cache,
    "other-mel-normalisation": lambda: _mel_filters(None, "slaney"),
    "other-mel-scale": lambda: _mel_filters("slaney", "htk"),
}
_WHISPER_FAULTS = {
    "scaled-encoder-matrix": lambda model: _scaled(model, "encoder.layers.2.mlp.fc2.weight"),
    "lost-encoder-head": lambda model: _scaled(
        model, "encoder.layers.2.self_attn.out_proj.weight", columns=64, factor=0
    ),
    "lost-cross-attention-head": lambda model: _scaled(
        model, "decoder.layers.2.encoder_attn.out_proj.weight", columns=64, factor=0
    ),
}
_BERT_FAULTS = {
    "scaled-matrix": lambda model: _scaled(model, "layer.2.output.dense.weight"),
    "reordered": lambda _: _changed_result(
        "seqwise.poolers.SequencePooler.forward", lambda outputs: outputs.roll(1, 0)
    ),
}
_EMBEDDING_FAULTS = {
    "wrong-pooling": _cls_pooling,
    "no-normalisation": lambda _: patch(
        f"{_POOLER}.activations.PoolerNormalize.forward_chunk", lambda _, vectors: vectors
    ),
}
_RERANK_FAULTS = {
    "no-token-types": lambda _: patch(
        "vllm.model_executor.models.bert._encode_token_type_ids", lambda *_: None
    ),
    "wrong-activation": lambda _: _changed_result(
        "seqwise.heads.ClassifierPoolerHead.forward", lambda logits: logits.sigmoid()
    ),
}
_IN_SERVER = VARIANTS | _READING_FAULTS | faulty_images.SERVER_FAULTS
_IN_WORKER = _WHISPER_FAULTS | _BERT_FAULTS | _EMBEDDING_FAULTS | _RERANK_FAULTS
_IN_WORKER |= faulty_images.WORKER_FAULTS
# The names of the faults, by the suite that tests the model.
FAULTS = {
    "drift": [*_READING_FAULTS, *_WHISPER_FAULTS],
    "embedding": [*_EMBEDDING_FAULTS, *_BERT_FAULTS],
    "rerank": [*_RERANK_FAULTS, *_BERT_FAULTS],
}


class Worker:
    """The method that vLLM adds to its worker."""

    def plant_fault(self, name):
        """Undo the last fault in the model, and plant this one if it is the worker's."""
        with torch.inference_mode():
            _planted.close()
            if name in _IN_WORKER:
                _planted.enter_context(_IN_WORKER[name](self.get_model()))


async def planting(request, call_next):
    """Answer /fault by planting the fault that it names, and pass other requests on to vLLM."""
    from starlette.responses import JSONResponse

    if request.url.path != "/fault":
        return await call_next(request)
    name, engine = request.query_params["name"], request.app.state.engine_client
    if name not in {"none", *_IN_SERVER, *_IN_WORKER}:
        return JSONResponse({"error": f"there is no fault {name!r}"}, 400)
    _planted.close()
    if name in _IN_SERVER:
        _planted.enter_context(_IN_SERVER[name]())
    await engine.collective_rpc("plant_fault", args=(name,))
    # What is cached of a file would hide the fault, or outlast it.
    await engine.reset_mm_cache()
    await engine.reset_prefix_cache()
    await engine.reset_encoder_cache()
    return JSONResponse({})
