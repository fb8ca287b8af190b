"""Every notebook and report in a real browser."""

import asyncio
import os
import re
import secrets
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from aiohttp import web
from install.browser import open_page
from playwright.sync_api import expect
from ports import reserved_port
from scripted import message, rows, serve, write_inputs

from capkit.cli.init import NOTEBOOKS
from capkit.report import write_report

expect.set_options(timeout=120_000)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_report_opens_offline_fits_a_laptop_and_prints(name, run_notebook, tmp_path):
    run_notebook(name, tmp_path)
    url = write_report(tmp_path / "out.ipynb").as_uri()
    with open_page() as page:
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda line: complaints.append(line.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.goto(url, wait_until="networkidle")
        assert ([request for request in requests if not request.startswith("data:")], complaints) == ([url], [])
        assert page.locator(".headline").bounding_box()["y"] < 200
        assert page.locator(".simulated").is_visible()
        assert "import " not in page.inner_text("body")
        assert page.evaluate(
            "[...document.querySelectorAll('html, .scroll')].every(e => e.scrollWidth <= e.clientWidth)"
        )
        assert page.pdf().startswith(b"%PDF")


@contextmanager
def jupyterlab(folder):
    """A JupyterLab on loopback, in a `capkit init` folder, with its news, update and extension look-ups off."""
    subprocess.run([sys.executable, "-m", "capkit", "init", folder], check=True, capture_output=True)
    port, token = reserved_port(), secrets.token_hex()
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", f"--IdentityProvider.token={token}"),
        *("--LabApp.news_url=", "--LabApp.extension_manager=readonly", "--expose-app-in-browser"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    env = os.environ | {name: str(folder / ".jupyter") for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR")}
    with subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options], cwd=folder, env=env, stderr=subprocess.DEVNULL
    ) as lab:
        try:
            deadline = time.monotonic() + 60
            while lab.poll() is None and time.monotonic() < deadline and not listens(port):
                time.sleep(0.2)
            with open_page() as page:
                yield page, f"http://127.0.0.1:{port}/doc/tree/{{}}.ipynb?token={token}"
        finally:
            lab.terminate()


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def open_notebook(page, url):
    page.goto(url)
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'")


def start_all_cells(page):
    # After an interrupt the kernel discards whatever reaches it until its queue is empty.
    page.evaluate("""async () => {
      const kernel = window.jupyterapp.shell.currentWidget.sessionContext.session.kernel
      while ((await kernel.requestExecute({code: '', silent: true}).done).content.status !== 'ok');
    }""")
    page.evaluate("() => { window.finished = window.jupyterapp.commands.execute('notebook:run-all-cells') }")


def finished_outputs(page):
    cells = page.evaluate("window.finished.then(() => window.jupyterapp.shell.currentWidget.model.toJSON().cells)")
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert not [output for output in outputs if output["output_type"] == "error"]
    assert all(cell["execution_count"] for cell in cells if cell["cell_type"] == "code")
    return str(outputs)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_runs_in_jupyterlab(name, tmp_path):
    with jupyterlab(tmp_path) as (page, url):
        open_notebook(page, url.format(name))
        start_all_cells(page)
        assert "Simulated" in finished_outputs(page)
    assert list(Path("runs").glob("*/summary.json"))


def test_in_jupyterlab_progress_shows_an_interrupt_resumes_and_running_again_sends_nothing(tmp_path):
    async def slow(request, seen):
        await asyncio.sleep(0.3)
        return web.json_response(message())

    with serve(slow) as server:
        write_inputs(tmp_path, server, rows(100))
        with jupyterlab(tmp_path) as (page, url):
            notebook = Path("replay.ipynb")
            notebook.write_bytes(notebook.read_bytes().replace(b"sample = None", b"sample = 's.jsonl'"))
            open_notebook(page, url.format("replay"))
            page.set_viewport_size({"width": 1280, "height": 3000})
            start_all_cells(page)
            expect(page.locator(".jp-OutputArea-output", has_text=re.compile(r" [1-9]\d/210")).first).to_be_visible()
            page.evaluate("window.jupyterapp.commands.execute('notebook:interrupt-kernel')")
            expect(page.get_by_text("KeyboardInterrupt: To resume, set `run_dir")).to_be_visible()
            assert len(server.seen) < 210
            for origin in ("Resumed the run", "this is the stored run"):
                start_all_cells(page)
                assert origin in finished_outputs(page)
                expect(page.locator(".capkit .aside", has_text=origin).first).to_contain_text("in the first cell")
                assert len(server.seen) == 210


CONTRAST = """() => {
  const light = colour => {
    const [r, g, b] = colour.match(/[\\d.]+/g).map(v => ((v / 255 + 0.055) / 1.055) ** 2.4)
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05
  }
  const behind = e => {
    const colour = getComputedStyle(e).backgroundColor
    return colour.startsWith('rgb(') || !e.parentElement ? colour : behind(e.parentElement)
  }
  const written = [...document.querySelectorAll('.capkit *')].filter(e => e.firstChild?.nodeValue?.trim())
  const ratios = written.map(e => light(getComputedStyle(e).color) / light(behind(e)))
  return [written.length, Math.min(...ratios.map(ratio => Math.max(ratio, 1 / ratio)))]
}"""


@pytest.mark.parametrize("trusted", [False, True])
def test_an_executed_notebook_is_readable_in_the_dark_theme(trusted, run_notebook, tmp_path):
    run_notebook("replay", tmp_path)
    with jupyterlab(tmp_path) as (page, url):
        page.set_viewport_size({"width": 1280, "height": 4000})
        open_notebook(page, url.format("replay" if trusted else "out"))
        page.evaluate("window.jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'})")
        expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
        if trusted:
            start_all_cells(page)
            finished_outputs(page)
        expect(page.get_by_text("Route gateway loses").first).to_be_visible()
        cell = page.locator(".capkit td div", has_text="agent").first
        assert cell.evaluate("e => getComputedStyle(e).textAlign") == "left"
        count, least_contrast = page.evaluate(CONTRAST)
        assert count > 50 and least_contrast >= 3
