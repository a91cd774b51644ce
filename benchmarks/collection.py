"""What the plugin adds to collection and to start-up, as ratios of CPU time in one run.

python benchmarks/collection.py [ROUNDS]
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

CONFIGURATIONS = 1000
WITHOUT = ("-p", "no:pytest_trtllm.plugin")
BARE = f"""import pytest

@pytest.mark.parametrize("n", range({CONFIGURATIONS}))
def test_bare(n): pass
"""


def seconds(folder, arguments, tests):
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *arguments]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.stdout.count("::") != tests:
        sys.exit(f"expected {tests} tests, but pytest printed:\n{done.stdout}")
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare(name, folder, ours, theirs, tests, rounds):
    pairs = [[seconds(folder, side, tests) for side in (ours, theirs)] for _ in range(rounds)]
    slow, fast = map(median, zip(*pairs, strict=True))
    # Within pairs, as a machine's speed wanders by more than this.
    more = 1000 * median(one - other for one, other in pairs)
    print(f"{name}: {slow:.2f} s against {fast:.2f} s, {slow / fast:.2f}x; {more:+.0f} ms")


def main(rounds):
    configs = [{"dtype": d, "tp": tp} for d in ("float16", "bfloat16") for tp in (1, 2, 4, 8, 16)]
    models = [{"model": f"m{n}", "configs": configs} for n in range(CONFIGURATIONS // len(configs))]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # With bytecode cached, as for an installed package; the first round fills the cache.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(folder / ".bytecode")
        (folder / "pytest.ini").write_text("[pytest]\n")
        (folder / "many.yaml").write_text(json.dumps({"models": models}))
        (folder / "test_bare.py").write_text(BARE)
        (folder / "test_one.py").write_text("def test_one(): pass\n")
        ours = ("--trtllm-bundled", "--trtllm-config=many.yaml")
        bare = (*WITHOUT, "test_bare.py")
        compare("1,000 configurations", folder, ours, bare, CONFIGURATIONS, rounds)
        compare("unused plugin", folder, ("test_one.py",), (*WITHOUT, "test_one.py"), 1, 8 * rounds)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
