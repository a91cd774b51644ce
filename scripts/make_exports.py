"""Real exports, by their makers' tools. Runs in the makers' environment, without our package.

Beside each export lies `NAME.theirs.safetensors`: for the first layer's modules, the weight as the
maker dequantises it, and an input with the maker's fake quantisation of it.
"""

import argparse
import copy
import functools
import shutil
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from safetensors.torch import load_file, save_file

GROUP, LENGTH = 64, 128
ROUTERS = ["lm_head", r"re:.*\.gate$", r"re:.*router.*"]


def load(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).eval()


@functools.cache
def tokenizer_for_tools(source):
    """Return a tokenizer that the tools may change, and that is saved with no export."""
    return transformers.AutoTokenizer.from_pretrained(source)


@functools.cache
def tokenized(source, text, samples):
    """Return the model's tokenizer, and that many batches from all over the text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = tokenizer(text[:200_000], return_tensors="pt").input_ids
    batches = ids.split(LENGTH, 1)[:-1]
    return tokenizer, batches[:: len(batches) // samples][:samples]


def first_layer(model):
    return {
        name: module
        for name, module in model.named_modules()
        if ".layers.0." in name and isinstance(module, torch.nn.Linear)
    }


def inputs_of(model, batches):
    found, modules = {}, first_layer(model)
    hooks = [
        module.register_forward_pre_hook(lambda _, args, n=name: found.update({n: args[0][-16:]}))
        for name, module in modules.items()
    ]
    model(batches[0][:, :16])
    for hook in hooks:
        hook.remove()
    return found


def modelopt(preset, *, cache=False, group=None, others=()):
    """`others` give some modules another preset's quantisers."""

    def make(source, batches, target):
        import modelopt.torch.quantization as mtq
        from modelopt.torch.export import export_hf_checkpoint, unified_export_hf
        from modelopt.torch.quantization.qtensor import NVFP4QTensor

        config = copy.deepcopy(getattr(mtq, preset))
        for pattern, other in others:
            for entry in copy.deepcopy(getattr(mtq, other)["quant_cfg"]):
                if entry.get("quantizer_name") in ("*weight_quantizer", "*input_quantizer"):
                    name = pattern + entry["quantizer_name"]
                    config["quant_cfg"].append(entry | {"quantizer_name": name})
        config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"] if cache else []
        for entry in config["quant_cfg"] if group else ():
            for part in entry["cfg"] if isinstance(entry.get("cfg"), list) else [entry.get("cfg")]:
                sizes = (part or {}).get("block_sizes", {})
                sizes.update({axis: group for axis in sizes if isinstance(axis, int)})
        model = load(source)
        inputs, theirs = inputs_of(model, batches), {}
        # No recipe quantises the head, which would take most of the time.
        mtq.quantize(model, config, lambda model: [model.base_model(batch) for batch in batches])
        unified_export_hf.requantize_resmooth_fused_llm_layers(model)
        four = set()
        for name, module in first_layer(model).items():
            # Of W4A8's two roundings, the second is the kernel's and is not stored.
            first = next(module.weight_quantizer.children(), module.weight_quantizer)
            if first.num_bits == (2, 1):
                # Its fake quantisation needs CUDA, so its real quantisation stands in.
                four.add(name)
            elif first.is_enabled:
                with module.input_quantizer.disable_pre_quant_scale():
                    weight, x = first(module.weight), inputs[name]
                    rounded = module.input_quantizer(x.float())
                theirs |= {f"{name}.weight": weight, f"{name}.x": x, f"{name}.rounded": rounded}
        export_hf_checkpoint(model, export_dir=target)
        stored = load_file(target / "model.safetensors")
        for name in four:
            packed, x = stored[f"{name}.weight"], inputs[name].float()
            whole = NVFP4QTensor(torch.Size([len(packed), x.shape[-1]]), torch.float32, packed)
            scales = stored[f"{name}.weight_scale"], stored[f"{name}.weight_scale_2"]
            theirs[f"{name}.weight"] = _from_nvfp4(whole, *scales)
            if (scale := stored.get(f"{name}.input_scale")) is not None:
                rounded = NVFP4QTensor.quantize(x, 16, weights_scaling_factor_2=scale)
                theirs |= {f"{name}.x": x, f"{name}.rounded": _from_nvfp4(*rounded)}
        return theirs

    return make


def _from_nvfp4(tensor, scale, second):
    return tensor.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})


def llmcompressor(*presets, method=None, cache=False, **weights):
    """Of two presets, the second is for the down projections. `weights` change their settings."""

    def make(source, batches, target):
        import datasets
        from compressed_tensors.quantization import forward_quantize, preset_name_to_scheme
        from llmcompressor import oneshot
        from llmcompressor.modifiers import gptq, quantization, transform

        groups = {}
        for preset, targets in zip(presets, ("Linear", "re:.*down_proj$"), strict=False):
            scheme = groups[preset] = preset_name_to_scheme(preset, [targets])
            for part in filter(None, (scheme.weights, scheme.input_activations)):
                part.group_size = GROUP if part.group_size == 128 else part.group_size
            scheme.weights = scheme.weights.model_copy(update=weights)
        stored = {"num_bits": 8, "type": "float", "strategy": "tensor"} if cache else None
        last = gptq.GPTQModifier if method == "gptq" else quantization.QuantizationModifier
        before = {
            "awq": lambda: transform.AWQModifier(n_grid=5),
            "smoothquant": lambda: transform.SmoothQuantModifier(smoothing_strength=0.7),
            "rotation": lambda: transform.SpinQuantModifier(
                rotations=["R1", "R2"], transform_type="hadamard", transform_block_size=GROUP
            ),
        }
        recipe = [before[method]()] if method in before else []
        recipe.append(last(config_groups=groups, ignore=ROUTERS, kv_cache_scheme=stored))
        rows = [{"input_ids": b[0].tolist(), "attention_mask": [1] * b.numel()} for b in batches]
        model, theirs = load(source), {}
        inputs = inputs_of(model, batches)
        oneshot(
            model=model,
            processor=tokenizer_for_tools(source),
            recipe=recipe,
            dataset=datasets.Dataset.from_list(rows),
            num_calibration_samples=len(rows),
        )
        for name, module in first_layer(model).items():
            if scheme := getattr(module, "quantization_scheme", None):
                weight = forward_quantize(module, module.weight, "weight", scheme.weights)
                theirs[f"{name}.weight"] = weight
                if scheme.input_activations and name in inputs:
                    x = inputs[name].float()
                    rounded = forward_quantize(module, x, "input", scheme.input_activations)
                    theirs |= {f"{name}.x": x, f"{name}.rounded": rounded}
        model.save_pretrained(target, save_compressed=True)
        return theirs

    return make


def auto_round(layout, **settings):
    """AutoGPTQ and AutoAWQ need CUDA. AutoRound writes their layouts, and has their readers."""

    def make(source, batches, target):
        from auto_round import AutoRound

        tokenizer = tokenizer_for_tools(source)
        tool = AutoRound(load(source), tokenizer, iters=0, disable_opt_rtn=True, **settings)
        model, _ = tool.quantize()
        theirs = {f"{n}.weight": m.weight.clone() for n, m in first_layer(model).items()}
        tool.save_quantized(str(draft := target.with_suffix(".draft")), format=layout)
        next(draft.rglob("config.json")).parent.rename(target)
        return theirs

    return make


RECIPES = {
    "modelopt-fp8": modelopt("FP8_DEFAULT_CFG", cache=True),
    "modelopt-fp8-channel": modelopt("FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-fp8-block": modelopt("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", group=GROUP),
    "modelopt-nvfp4": modelopt("NVFP4_DEFAULT_CFG"),
    "modelopt-int4-awq": modelopt("INT4_AWQ_CFG", group=GROUP),
    "modelopt-w4a8-awq": modelopt("W4A8_AWQ_BETA_CFG", group=GROUP),
    "modelopt-int8-smoothquant": modelopt("INT8_SMOOTHQUANT_CFG"),
    "modelopt-mixed": modelopt("FP8_DEFAULT_CFG", others=[("*mlp", "NVFP4_DEFAULT_CFG")]),
    "llmcompressor-fp8": llmcompressor("FP8", cache=True),
    "llmcompressor-fp8-dynamic": llmcompressor("FP8_DYNAMIC"),
    "llmcompressor-fp8-block": llmcompressor("FP8_BLOCK"),
    "llmcompressor-int8-smoothquant": llmcompressor("W8A8", method="smoothquant"),
    "llmcompressor-int4": llmcompressor("W4A16"),
    "llmcompressor-int4-gptq": llmcompressor("W4A16", method="gptq"),
    "llmcompressor-int4-awq": llmcompressor("W4A16_ASYM", method="awq"),
    "llmcompressor-int4-rotated": llmcompressor("W4A16", method="rotation"),
    "llmcompressor-nvfp4": llmcompressor("NVFP4"),
    "llmcompressor-mxfp4": llmcompressor("MXFP4A16"),
    "llmcompressor-mixed": llmcompressor("W4A16", "W8A16"),
    "autoround-gptq": auto_round("auto_gptq", bits=4, group_size=GROUP),
    "autoround-awq": auto_round("auto_awq", bits=4, group_size=GROUP, sym=False),
    "autoround-fp8-block": auto_round("fp8", scheme="FP8_BLOCK"),
}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--make", nargs=3, action="append", metavar=("RECIPE", "MODEL", "FOLDER"))
    parser.add_argument("--text", type=Path, help="to calibrate on (default: Python's manual)")
    parser.add_argument("--samples", type=int, default=8)
    given = parser.parse_args()
    # llmcompressor's AWQ pins its activations, which torch refuses without a GPU.
    torch.Tensor.pin_memory = lambda tensor: tensor
    text = given.text.read_text() if given.text else "\n".join(topics.values())
    for name, source, folder in given.make:
        started, target = time.monotonic(), Path(folder)
        tokenizer, batches = tokenized(source, text, given.samples)
        shutil.rmtree(target, ignore_errors=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        # llmcompressor shuffles the calibration samples, which changes the rounding of its sums.
        transformers.set_seed(0)
        theirs = RECIPES[name](source, batches, target)
        tokenizer.save_pretrained(target)
        theirs = {key: value.detach().float().clone().contiguous() for key, value in theirs.items()}
        save_file(theirs, f"{target}.theirs.safetensors")
        print(f"made {name} in {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
