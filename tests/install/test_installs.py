"""capkit as users get it: in a new environment, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PINS = ["--quiet", "--constraint", ROOT / "constraints.txt"]


def run(*command, bin_folder=None, cwd=None):
    # No UTF-8 locale, so that code which leans on one fails here.
    env = (
        os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"} if bin_folder else dict(os.environ)
    )
    if bin_folder:
        env["PATH"] = f"{bin_folder}{os.pathsep}{env['PATH']}"
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def first_steps_work(bin_folder):
    run("capkit", "init", "study", bin_folder=bin_folder)
    run(*["papermill", "replay.ipynb", "out.ipynb", "-p", "sample", "s.jsonl"], bin_folder=bin_folder, cwd="study")
    run("capkit", "report", "out.ipynb", bin_folder=bin_folder, cwd="study")
    [summary] = Path("study").glob("runs/*/summary.json")
    assert json.loads(summary.read_bytes())["simulated"]
    assert "Simulated" in Path("study/out.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_install(source, tmp_path):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    target = next(Path("dist").glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/python", "-m", "pip", "install", *PINS, target)
    first_steps_work(tmp_path / "env" / "bin")
    shutil.rmtree("env")


def test_the_conda_environment_works_and_passes_the_tests_on_python_3_13(tmp_path):
    run("git", "clone", "--quiet", ROOT, "clone")
    if (ROOT.parent / "shared").is_dir():
        Path("shared").symlink_to(ROOT.parent / "shared")
    bin_folder = tmp_path / "env" / "bin"
    run("micromamba", "create", "-qy", "-p", tmp_path / "env", "-f", "environment.yml", cwd="clone")
    first_steps_work(bin_folder)
    run("python", "-c", "import sys; assert sys.version_info[:2] == (3, 13)", bin_folder=bin_folder)
    run(bin_folder / "python", "-m", "pip", "install", *PINS, "--editable", ".[dev]", cwd="clone")
    # These two pass accented names to the system, which an ASCII locale cannot do. `make test` runs them.
    chosen = "not however_it_was_saved and not outside_the_consoles_encoding"
    options = ["-q", "-n", "auto", "--dist", "worksteal", "-m", "not slow", "-k", chosen]
    run("pytest", *options, bin_folder=bin_folder, cwd="clone")
    shutil.rmtree("env")
