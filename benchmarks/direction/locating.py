"""`locate` on lost heads and mis-scaled matrices: python -m benchmarks.direction.locating"""

import random
import time

from pytest_trtllm.backends.transformers import anatomy
from pytest_trtllm.commands.locate import locate
from pytest_trtllm.tasks.drift import signatures
from pytest_trtllm.tasks.drift.compare import fit_signatures
from tests.support import models
from tests.support.bench import LocalOracle

from .faults import parser_of
from .rig import Rig


def damage(model, number):
    """Zero a head, or for an odd `number` rescale a matrix; return the layer and the part."""
    draw, layers = random.Random(number), anatomy.layers(model)
    index = draw.randrange(len(layers))
    if number % 2:
        named = [(n, m) for n, m in layers[index].named_modules() if isinstance(m, anatomy.LINEARS)]
        name, linear = draw.choice(named)
        anatomy.matrix(linear).mul_(draw.choice((0.7, 1.4)))
        return f"layer {index}", name
    weight, heads = (
        anatomy.matrix(anatomy.attention_outputs(layers[index])[0]),
        model.config.num_attention_heads,
    )
    head = draw.randrange(heads)
    weight.chunk(heads, 1)[head].zero_()
    return f"layer {index}", f"head {head}"


def row_of(rig, oracle, name, engine, part=None):
    """Run `locate` on an engine's errors, and return a row on whether it found the planted part."""
    (run, _), reference = rig.run(name, engine), rig.bench.reference
    check = run.task.set_up(run.measured, run.inputs)
    errors = fit_signatures(check, run.measured.output.stages[""]).residuals.values
    residuals = signatures.residuals(reference, errors, rig.options.dtype, "top-k")
    started = time.monotonic()
    location = locate(oracle, rig.bench.task.requests, reference, residuals)
    layer, _, parts = location.suspects[0][0].partition(", ")
    return {
        "name": name,
        "planted": part and ", ".join(part),
        "first": bool(part) and layer == part[0] and part[1] in parts.split(" or "),
        "found": location.found,
        "status": run.verdict().status,
        "named": run.verdict().data.get("fault"),
        "seconds": round(time.monotonic() - started, 1),
        "said": location.lines()[0],
    }


def main():
    """Run `locate` on each planted case and on the other faults, and store a row for each."""
    parser = parser_of(__doc__)
    parser.add_argument("--cases", type=int, nargs=2, default=(0, 10), metavar=("FROM", "TO"))
    parser.add_argument("--others", default="healthy,attention-scale,int8-weights", metavar="A,B")
    options = parser.parse_args()
    rig = Rig(options)
    oracle = LocalOracle(models.deployment(rig.bench.folder, device=options.device))
    for number in range(*options.cases):
        llm = rig.bench.engine(dtype=options.dtype)
        part = damage(llm.engine.model, number)
        rig.write("locate", row_of(rig, oracle, f"case-{number}", lambda llm=llm: llm, part))
    for name in filter(None, options.others.split(",")):
        fault = None if name == "healthy" else name
        engine = lambda fault=fault: rig.bench.engine(fault, dtype=options.dtype)  # noqa: E731
        rig.write("locate", row_of(rig, oracle, name, engine))


if __name__ == "__main__":
    main()
