"""vLLM's server, with a fault in how it reads audio that a file names for each request.

python -m benchmarks.media.faulty_vllm FAULT_FILE --model openai/whisper-tiny ...

While the file is missing or says `none`, the server is unchanged.
"""

import io
import runpy
import sys
from pathlib import Path

import numpy as np
import soundfile


def faulty(load_audio, fault_file):
    """Return a stand-in for vLLM's `load_audio`, which gives one channel and its sample rate."""
    first_results = []

    def load(buffer, **options):
        fault = fault_file.read_text().strip() if fault_file.exists() else "none"
        if fault == "none":
            return load_audio(buffer, **options)
        if fault == "stale-audio-cache":
            first_results.append(load_audio(buffer, **options))
            return first_results[0]
        samples, rate = soundfile.read(buffer, dtype="float32", always_2d=True)
        if fault == "wrong-sample-rate":
            rate = options["sr"]
        elif fault == "dropped-channel":
            samples = samples[:, :1]
        elif fault == "cut-audio":
            samples = samples[: 20 * rate]
        elif fault == "aliasing":
            frames = np.arange(len(samples))
            instants = np.arange(0, len(frames), rate / options["sr"])
            samples, rate = np.interp(instants, frames, samples.mean(axis=1)), options["sr"]
        else:
            raise ValueError(f"there is no fault {fault!r}")
        changed = io.BytesIO()
        soundfile.write(changed, samples, rate, "FLOAT", format="WAV")
        changed.seek(0)
        return load_audio(changed, **options)

    return load


if __name__ == "__main__":
    from vllm.entrypoints.speech_to_text.base import serving

    serving.load_audio = faulty(serving.load_audio, Path(sys.argv.pop(1)))
    runpy.run_module("vllm.entrypoints.openai.api_server", run_name="__main__")
