"""A user's project in a temporary folder, run as a user would: in a process of its own."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import yaml

# Other packages' plugins would add a second to each of hundreds of runs.
_FOREIGN = ("anyio", "huggingface_hub", "hypothesispytest", "platformdirs")
_QUICK_START = {"COLUMNS": "200", "PYTEST_ADDOPTS": " ".join(f"-p no:{name}" for name in _FOREIGN)}


@dataclass
class Outcome:
    code: int
    text: str
    report: dict

    @property
    def results(self):
        return self.report["results"]

    @property
    def statuses(self):
        return [result["status"] for result in self.results]

    def __repr__(self):
        return f"exit {self.code}\n{self.text}"


class Project:
    def __init__(self, folder: Path):
        self.folder = folder

    def write(self, name, content):
        """Text is dedented; anything else is written as YAML."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = textwrap.dedent(content) if isinstance(content, str) else yaml.safe_dump(content)
        path.write_text(text, encoding="utf-8")
        return path

    def environment(self, **changes):
        inherited = {n: v for n, v in os.environ.items() if not n.startswith("PYTEST_")}
        return inherited | _QUICK_START | {n: str(v) for n, v in changes.items()}

    def python(self, *arguments, timeout=900, **environment):
        report = self.folder / "report" / "results.json"
        report.unlink(missing_ok=True)
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=self.folder,
            env=self.environment(**environment),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
        stored = json.loads(report.read_text()) if report.exists() else {"results": []}
        return Outcome(done.returncode, done.stdout, stored)

    def pytest(self, *arguments, **environment):
        """Keywords are environment variables."""
        return self.python("-m", "pytest", "--trtllm-report=report", *arguments, **environment)

    def command(self, *arguments, **environment):
        """`pytest-trtllm ...`."""
        return self.python("-m", "pytest_trtllm.cli", *arguments, **environment)

    def run(self, *arguments, **environment):
        """`pytest-trtllm run ...`."""
        return self.command("run", "--trtllm-report=report", *arguments, **environment)
