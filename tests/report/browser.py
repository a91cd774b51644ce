"""The Chromium on PATH, cut off from the network."""

import os
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest

_BROWSERS = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--window-size=1280,900",
)


@contextmanager
def chromium(profile):
    browser, driver = (
        next(filter(None, map(shutil.which, _BROWSERS)), None),
        shutil.which("chromedriver"),
    )
    if not browser or not driver:
        pytest.skip("needs chromium and chromedriver on PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    for flag in (*_FLAGS, f"--user-data-dir={profile}", *as_root):
        options.add_argument(flag)
    # Given a driver, selenium has no cause to look for one, and it may not fetch one either.
    with mock.patch.dict(os.environ, SE_OFFLINE="true", SE_AVOID_STATS="true", no_proxy="*"):
        session = webdriver.Chrome(options, webdriver.ChromeService(driver))
    with session:
        yield session


def set_scheme(browser, scheme):
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
