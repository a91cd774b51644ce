"""Reading files, and what a model's input processor makes of `multi_modal_data`."""

import numpy as np
import soundfile
import standin_model
import torch
from PIL import Image


def load_image(image, format="pt", device="cpu"):
    """Transparent pixels go on white. Like upstream's, it does not read the EXIF orientation."""
    opened = Image.open(image).convert("RGBA")
    picture = Image.alpha_composite(Image.new("RGBA", opened.size, "white"), opened).convert("RGB")
    if format == "pil":
        return picture
    return torch.tensor(np.asarray(picture)).permute(2, 0, 1) / 255


def load_audio(audio, format="pt", device="cuda"):
    return soundfile.read(audio)


def processed(llm, inputs):
    """Return the prompt's ids, and the model's further arguments."""
    data, config = inputs["multi_modal_data"], llm.network.config
    processor = standin_model.processor(llm.args.tokenizer)
    if config.model_type != "whisper":
        arrays = [(image * 255).round().byte().permute(1, 2, 0).numpy() for image in data["image"]]
        arguments = processor(
            text=[inputs["prompt"]],
            images=[list(map(Image.fromarray, arrays))],
            add_special_tokens=False,
            return_tensors="pt",
        )
        del arguments["attention_mask"]
        return arguments.pop("input_ids")[0].tolist(), dict(arguments)
    [(waveform, rate)] = data["audio"]
    if rate != processor.sampling_rate:
        raise ValueError(f"Whisper expects {processor.sampling_rate} Hz audio; got {rate} Hz")
    assert (llm.args.max_input_len or 1024) >= 1500, "the cross KV pool is too small"
    waveform = np.asarray(waveform, np.float32)
    waveform = waveform.mean(axis=1) if waveform.ndim == 2 else waveform
    features = processor(waveform, sampling_rate=rate, return_tensors="pt").input_features
    ids = llm.tokenizer.encode(inputs["prompt"], add_special_tokens=False)
    return ids, {"input_features": features.to(llm.network.dtype)}
