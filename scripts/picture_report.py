"""Makes the README's picture of a report: python -m scripts.picture_report

It checks pythia-14m on the embedded engine, once healthy and once with a wrong RoPE base, and
photographs the top of the run's report.html. It needs the tests' packages, Chromium and
chromedriver.
"""

import io
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from tests.report.browser import chromium, set_scheme
from tests.support.models import PYTHIA, REVISIONS, ROOT

PICTURE = ROOT / "docs/report.png"
CONFIG = f"""
backend: transformers
models:
  - model: {PYTHIA}
    revision: {REVISIONS[PYTHIA]}
    device: cpu
    dtype: float16
    configs:
      - suites: [drift, sampler]
      - options: {{fault: rope-base-10}}
"""
WIDTH = 1080
# Twice the page's size stays sharp on a dense screen, and few colours keep the file small.
SCALE = 2
COLOURS = 48
MARGIN = 12


def run_checks(folder: Path) -> Path:
    """Run the checks in a folder, and return the path of their report's page."""
    (folder / "accuracy.yaml").write_text(CONFIG)
    flags = ["--trtllm-config=accuracy.yaml", "--trtllm-report=report"]
    command = [sys.executable, "-m", "pytest_trtllm.cli", "run", *flags]
    if subprocess.run(command, cwd=folder, check=False).returncode != 1:
        sys.exit("the run should have failed on its planted fault; see its output above")
    return folder / "report/report.html"


def photograph(page: Path, profile: Path) -> Image.Image:
    """Return a picture of the page from its top to the end of the failure's first plot."""
    screen = {"width": WIDTH, "height": 1200, "deviceScaleFactor": SCALE, "mobile": False}
    with chromium(profile) as browser:
        browser.execute_cdp_cmd("Emulation.setScrollbarsHidden", {"hidden": True})
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        set_scheme(browser, "light")
        browser.get(page.as_uri())
        plot = browser.find_element("css selector", ".estimate").rect
        picture = Image.open(io.BytesIO(browser.get_screenshot_as_png()))
    bottom = round(plot["y"] + plot["height"]) + MARGIN
    return picture.convert("RGB").crop((0, 0, SCALE * WIDTH, SCALE * bottom))


def main() -> None:
    """Run the checks in a temporary folder, and write the picture of their report."""
    with tempfile.TemporaryDirectory() as folder:
        picture = photograph(run_checks(Path(folder)), Path(folder, "profile"))
    picture.quantize(COLOURS, Image.Quantize.FASTOCTREE).save(PICTURE, optimize=True)


if __name__ == "__main__":
    main()
