"""Install the real gateways and the real model that `make test-real` needs, each in a folder of its own.

They are kept in `$CAPKIT_REAL_DIR`, by default `capkit/real` in the user's cache folder.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LITELLM_VERSION = "1.108.22"
PORTKEY_VERSION = "1.15.2"
HONO_SERVER_VERSION = "1.13.8"  # with later ones, Portkey answers every stream with a 500
TENSORZERO_VERSION = "2026.6.0"
LLAMA_VERSION = "9222"
MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERTER_PACKAGES = ["gguf", "numpy", "huggingface_hub"]

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
ROOT = Path(os.environ.get("CAPKIT_REAL_DIR") or CACHE / "capkit" / "real").resolve()
LITELLM = ROOT / f"litellm-{LITELLM_VERSION}-py{sys.version_info.major}.{sys.version_info.minor}"
PORTKEY = ROOT / f"portkey-{PORTKEY_VERSION}-hono-{HONO_SERVER_VERSION}"
TENSORZERO = ROOT / f"tensorzero-{TENSORZERO_VERSION}-py{sys.version_info.major}.{sys.version_info.minor}"
LLAMA = ROOT / f"llama.cpp-{LLAMA_VERSION}"
MODEL = ROOT / "smollm2-135m-q8"


def installed(folder):
    """Whether an install ran to its end. These environments cannot be moved, so a last file marks them whole."""
    return (folder / ".complete").exists()


def run(*command, cwd=None):
    """Run a program, and show its output only if it fails."""
    program = shutil.which(command[0])
    if program is None:
        raise SystemExit(f"make test-real needs {command[0]}, which was not found. Install it and run again.")
    done = subprocess.run([program, *command[1:]], cwd=cwd, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")


def make_venv(folder, packages):
    """A virtual environment with these packages. Bytecode is compiled now, or every start would pay for it."""
    run(sys.executable, "-m", "venv", folder)
    python = folder / "bin" / "python"
    run(python, "-m", "pip", "install", "--compile", "--disable-pip-version-check", *packages)
    return python


def install_litellm(folder):
    make_venv(folder, [f"litellm[proxy]=={LITELLM_VERSION}"])


def install_portkey(folder):
    folder.mkdir()
    package = {
        "private": True,
        "dependencies": {"@portkey-ai/gateway": PORTKEY_VERSION},
        "overrides": {"@hono/node-server": HONO_SERVER_VERSION},
    }
    (folder / "package.json").write_text(json.dumps(package), encoding="utf-8")
    run("npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", cwd=folder)


def install_tensorzero(folder):
    make_venv(folder, [f"tensorzero=={TENSORZERO_VERSION}"])


def install_llama(folder):
    package = f"llama.cpp={LLAMA_VERSION}=cpu*"
    run("micromamba", "create", "--yes", "--prefix", folder, "--override-channels", "-c", "conda-forge", package)


def install_model(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        python = make_venv(scratch / "venv", CONVERTER_PACKAGES)
        files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
        run(python.with_name("hf"), "download", MODEL_NAME, *files, "--local-dir", scratch / "model")
        run(python, Path(__file__).with_name("to_gguf.py"), scratch / "model", scratch / "f16.gguf")
        run(LLAMA / "bin" / "llama-quantize", scratch / "f16.gguf", folder / "model.gguf", "Q8_0")


def ensure(*parts):
    """Install each (folder, installer) in turn, starting afresh where an earlier attempt was cut short."""
    for folder, install in parts:
        if not installed(folder):
            print(f"Installing {folder.name}", flush=True)
            shutil.rmtree(folder, ignore_errors=True)
            install(folder)
            (folder / ".complete").touch()
        print(f"Ready: {folder}", flush=True)


def main():
    ROOT.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(ensure, (LITELLM, install_litellm)),
            pool.submit(ensure, (PORTKEY, install_portkey), (TENSORZERO, install_tensorzero)),
            pool.submit(ensure, (LLAMA, install_llama), (MODEL, install_model)),
        ]
    for job in jobs:
        job.result()


if __name__ == "__main__":
    main()
