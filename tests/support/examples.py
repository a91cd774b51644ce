"""The examples in docs/architecture.md, as a package of the reader's own."""

import os
import re
import shlex

from .models import PYTHIA, ROOT, folder


def install(project, heading):
    """Writes each block of that section that has a `title="file"` into the project.

    Returns the section's pytest-trtllm commands, each as arguments for `project.command`, and the
    environment in which the files can be imported and their entry points are found.
    """
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    for name, text in re.findall(r'^```\w+ title="(.+?)"\n(.*?)^```', section, re.M | re.S):
        if name == "pyproject.toml":
            project.write("example-1.dist-info/METADATA", "Name: example\nVersion: 1\n")
            name = "example-1.dist-info/entry_points.txt"
            text = text.replace("project.entry-points.", "").replace('"', "")
        project.write(name, text)
    commands = [shlex.split(line) for line in re.findall("^pytest-trtllm (.*)", section, re.M)]
    paths = filter(None, (os.environ.get("PYTHONPATH"), str(project.folder)))
    # The pinned commit, which the bundled references are of.
    (project.folder / "models").mkdir()
    (project.folder / "models/pythia-14m").symlink_to(folder(PYTHIA))
    return commands, {"PYTHONPATH": os.pathsep.join(paths), "LLM_MODELS_ROOT": "models"}
