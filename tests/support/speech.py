"""A tiny random Whisper, and a mock of vLLM's transcription route that answers from an engine."""

import email
import json
from dataclasses import replace

from pytest_trtllm import OutputConfig, Request, SamplingConfig
from pytest_trtllm.core.audio import FIRST_TIMESTAMP, NO_TIMESTAMPS, transcription_prompt

_WORDS = [f"w{number}" for number in range(24)]
_CONTROLS = ["endoftext", "startoftranscript", "en", "de", "es", "transcribe", "notimestamps"]
_TIMESTAMPS = 12
END = len(_WORDS)


def write_model(folder):
    """It has 150 encoder positions. It tends to write two timestamps after six words."""
    import tokenizers
    import torch
    import transformers

    vocabulary = tokenizers.models.WordLevel({word: i for i, word in enumerate(_WORDS)}, "w0")
    tokenizer = tokenizers.Tokenizer(vocabulary)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = [*_CONTROLS, *(f"{0.02 * step:.2f}" for step in range(_TIMESTAMPS))]
    tokenizer.add_special_tokens([f"<|{name}|>" for name in names])
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|endoftext|>"
    )
    wrapped.save_pretrained(folder)
    frontend = {"feature_size": 16, "hop_length": 1600, "n_fft": 1600}
    transformers.WhisperFeatureExtractor(**frontend).save_pretrained(folder)
    config = transformers.WhisperConfig(
        vocab_size=tokenizer.get_vocab_size(),
        num_mel_bins=16,
        max_source_positions=150,
        d_model=32,
        **dict.fromkeys(("encoder_layers", "decoder_layers"), 2),
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 64),
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), END),
        decoder_start_token_id=END + 1,
        begin_suppress_tokens=None,
        tie_word_embeddings=False,
        init_std=0.25,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.WhisperForConditionalGeneration(config).requires_grad_(False)
    # One channel says by position whether a timestamp is due.
    positions = model.model.decoder.embed_positions.weight
    positions[:, 0] = torch.tensor([25.0 if p % 8 in (1, 2) else -25.0 for p in range(448)])
    model.proj_out.weight[:, 0] = torch.arange(config.vocab_size) >= END + len(_CONTROLS)
    model.proj_out.weight[:, 0] *= 3
    model.save_pretrained(folder)
    return folder


class Transcriber:
    """Splits a transcript at its timestamps as vLLM does, which drops what is left unclosed."""

    def __init__(self, backend, owner="vllm"):
        self.backend, self.owner, self.forms = backend, owner, []

    def handle(self, http):
        if http.path == "/v1/models":
            return http.send(200, {"data": [{"id": "served", "owned_by": self.owner}]})
        if http.path != "/v1/audio/transcriptions":
            return http.send(404, {})
        head = f"Content-Type: {http.headers['Content-Type']}\r\n\r\n".encode()
        body = email.message_from_bytes(head + http.rfile.read(int(http.headers["Content-Length"])))
        form = {
            part.get_param("name", header="Content-Disposition"): part.get_payload(decode=True)
            for part in body.get_payload()
        }
        self.forms.append(form)
        return http.send(200, json.dumps(self.reply(form)))

    def reply(self, form):
        prompt = transcription_prompt(form["language"].decode())
        # A random model never learnt to stop.
        sampling = SamplingConfig(max_new_tokens=min(int(form.get("max_completion_tokens", 8)), 24))
        request = Request(prompt, sampling, OutputConfig(logprobs=0), audio=form["file"])
        if form.get("response_format") != b"verbose_json":
            untimed = replace(request, prompt=prompt.replace(FIRST_TIMESTAMP, NO_TIMESTAMPS))
            return {"text": self.backend.generate([untimed])[0].text}
        [output] = self.backend.generate([request])
        first = output.prompt_token_ids[-1]
        steps = [(token, step[token]) for token, step in zip(output.token_ids, output.logprobs)]  # noqa: B905
        steps = [(first, 0.0), *(step for step in steps if step[0] != END)]
        if len(steps) > 1 and steps[-2][0] < first <= steps[-1][0]:
            steps.append(steps[-1])
        segments, start = [], 0
        for index in range(1, len(steps)):
            if min(steps[index - 1][0], steps[index][0]) >= first:
                tokens, logprobs = zip(*steps[start:index], strict=True)
                times = {"start": 0.02 * (tokens[0] - first), "end": 0.02 * (tokens[-1] - first)}
                mean = sum(logprobs[1:]) / len(tokens)
                segments.append({**times, "tokens": tokens[1:-1], "avg_logprob": mean})
                start = index
        return {"text": output.text, "segments": segments}
