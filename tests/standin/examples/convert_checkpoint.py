"""Takes the flags of upstream's encoder-decoder conversion script, and writes its two folders."""

import argparse
import json
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--model_type", choices=["t5", "nmt", "bart"], default="t5")
parser.add_argument("--model_dir", type=Path, required=True)
parser.add_argument("--output_dir", type=Path, required=True)
parser.add_argument("--dtype", choices=["float16", "float32", "bfloat16"], default="float16")
parser.add_argument("--tp_size", type=int, default=1)
parser.add_argument("--pp_size", type=int, default=1)
args = parser.parse_args()

source = json.loads((args.model_dir / "config.json").read_text())
assert source["model_type"] == args.model_type
world = args.tp_size * args.pp_size
for half in ("encoder", "decoder"):
    config = {
        "architecture": f"{half.title()}Model",
        "model_type": args.model_type,
        "dtype": args.dtype,
        "mapping": {"world_size": world, "tp_size": args.tp_size, "pp_size": args.pp_size},
    }
    if half == "decoder":
        tokens = ("decoder_start_token_id", "eos_token_id", "pad_token_id")
        config |= {name: source[name] for name in tokens}
    (args.output_dir / half).mkdir(parents=True)
    (args.output_dir / half / "config.json").write_text(json.dumps(config))
    for rank in range(world):
        (args.output_dir / half / f"rank{rank}.safetensors").write_text(str(args.model_dir))
