"""Headless Chromium, for the browser tests and for the README's picture."""

import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

LAPTOP = {"width": 1280, "height": 800}


@contextmanager
def open_page():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "install Chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-quic"])
        try:
            yield browser.new_page(viewport=LAPTOP)
        finally:
            browser.close()


if __name__ == "__main__":
    with open_page() as page:
        page.goto(Path(sys.argv[1]).resolve().as_uri())
        page.screenshot(path=sys.argv[2])
