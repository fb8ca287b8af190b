"""Real servers on loopback, each started when a test first asks for it. Run `install.py` first."""

import json
import os
import shutil
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from ports import reserved_port
from real import install

HERE = Path(__file__).parent
START_TIMEOUT_S = 240
LITELLM_OFFLINE = [
    "LITELLM_LOCAL_MODEL_COST_MAP",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS",
    "LITELLM_LOCAL_BLOG_POSTS",
    "LITELLM_LOCAL_POLICY_TEMPLATES",
    "LITELLM_TELEMETRY_DISABLED",
]


def require(*folders):
    for folder in folders:
        if not install.installed(folder):
            pytest.fail(f"{folder.name} is not installed. Run `make test-real`.", pytrace=False)


def answers(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=2):
            return True
    except OSError:
        return False


@contextmanager
def running(command, ready, folder, env=None):
    """Run a server until the block ends, once a URL answers or a file exists. It inherits no key and no proxy."""
    output = folder / "server.log"
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), **(env or {})}
    with output.open("wb") as log:
        process = subprocess.Popen([str(part) for part in command], cwd=folder, env=env, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not (ready.exists() if isinstance(ready, Path) else answers(ready)):
            if process.poll() is not None or time.monotonic() > deadline:
                tail = output.read_text(encoding="utf-8", errors="replace")[-3000:]
                pytest.fail(f"{command[0]} did not start:\n{tail}", pytrace=False)
            time.sleep(0.1)
        yield
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def upstream_port():
    """Where LiteLLM's `claude` and `gpt` point. A test serves the sandbox provider here while it needs it."""
    return reserved_port()


@pytest.fixture(scope="session")
def llama_port():
    """Known before llama.cpp starts, so that LiteLLM can start without it."""
    return reserved_port()


@pytest.fixture(scope="session")
def llama(llama_port, tmp_path_factory):
    """SmolLM2-135M as the model `smol`, on all three APIs. `url` has no `/v1`."""
    require(install.LLAMA, install.MODEL)
    url = f"http://127.0.0.1:{llama_port}"
    command = [install.LLAMA / "bin" / "llama-server", "-m", install.MODEL / "model.gguf", "--alias", "smol"]
    command += ["--host", "127.0.0.1", "--port", llama_port, "--offline", "--no-ui"]
    command += ["-c", 8192, "-np", 1, "-t", 1, "--cache-ram", 1024]
    with running(command, f"{url}/health", tmp_path_factory.mktemp("llama")):
        yield SimpleNamespace(url=url, model="smol")


@pytest.fixture(scope="session")
def litellm(llama_port, upstream_port, tmp_path_factory):
    """The LiteLLM proxy: `url`, `key`, `key_env` (a variable that holds the key) and `log` (its payloads)."""
    require(install.LITELLM)
    folder, port, key = tmp_path_factory.mktemp("litellm"), reserved_port(), "sk-local-test-key"
    llama_url, upstream_url = f"http://127.0.0.1:{llama_port}", f"http://127.0.0.1:{upstream_port}"
    models = {
        "smol": ("hosted_vllm/smol", f"{llama_url}/v1"),
        "smol-messages": ("anthropic/smol", llama_url),
        "claude": ("anthropic/claude-sonnet-4-6", upstream_url),
        "claude-sonnet-4-6": ("anthropic/claude-sonnet-4-6", upstream_url),
        "gpt": ("openai/gpt-5.4", f"{upstream_url}/v1"),
        "gemini": ("gemini/gemini-2.5-flash", f"{upstream_url}/v1beta"),
        "bedrock": ("bedrock/converse/us.anthropic.claude-sonnet-4-6", upstream_url),
        "invoke": ("bedrock/invoke/us.anthropic.claude-sonnet-4-6", upstream_url),
        "vllm": ("hosted_vllm/house", f"{upstream_url}/v1"),
    }
    config = {
        "model_list": [
            {"model_name": name, "litellm_params": {"model": model, "api_base": base, "api_key": "sk-provider-dummy"}}
            for name, (model, base) in models.items()
        ],
        "general_settings": {"master_key": key},
        "router_settings": {"disable_cooldowns": True},
        "litellm_settings": {"callbacks": "litellm_log.logger"},
    }
    (folder / "config.yaml").write_text(json.dumps(config), encoding="utf-8")
    shutil.copy(HERE / "litellm_log.py", folder)  # LiteLLM looks for callbacks beside its config
    log, url = folder / "payloads.jsonl", f"http://127.0.0.1:{port}"
    env = dict.fromkeys(LITELLM_OFFLINE, "True") | {"HF_HUB_OFFLINE": "1", "PAYLOAD_LOG": str(log)}
    env |= {"ANTHROPIC_API_BASE": upstream_url, "OPENAI_BASE_URL": f"{upstream_url}/v1"}
    env |= {"ANTHROPIC_API_KEY": "sk-provider-dummy", "AWS_EC2_METADATA_DISABLED": "true"}
    env |= {"AWS_ACCESS_KEY_ID": "AKIDDUMMY", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_REGION_NAME": "us-east-1"}
    command = [install.LITELLM / "bin" / "litellm", "--config", "config.yaml", "--host", "127.0.0.1", "--port", port]
    with running(command, f"{url}/health/liveliness", folder, env), pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAPKIT_TEST_LITELLM_KEY", key)
        yield SimpleNamespace(url=url, key=key, key_env="CAPKIT_TEST_LITELLM_KEY", log=log)


def portkey_headers(upstream_url, provider="anthropic", lax=False):
    """Portkey takes its upstream from each request. `lax` lets fields that OpenAI lacks come back."""
    headers = {"x-portkey-provider": provider, "x-portkey-custom-host": f"{upstream_url}/v1"}
    return headers | ({"x-portkey-strict-open-ai-compliance": "false"} if lax else {})


@pytest.fixture(scope="session")
def portkey(tmp_path_factory):
    """The Portkey gateway: `url`, and `headers(upstream_url)`, which every request must carry."""
    require(install.PORTKEY)
    port = reserved_port()
    url = f"http://127.0.0.1:{port}"
    server = install.PORTKEY / "node_modules" / "@portkey-ai" / "gateway" / "build" / "start-server.js"
    command = ["node", "-r", HERE / "loopback.cjs", server, f"--port={port}", "--headless"]
    with running(command, url, tmp_path_factory.mktemp("portkey"), {"TRUSTED_CUSTOM_HOSTS": "127.0.0.1"}):
        yield SimpleNamespace(url=url, headers=portkey_headers)


@pytest.fixture(scope="session")
def tensorzero(upstream_port, tmp_path_factory):
    """TensorZero in front of a Messages provider: `url`, which speaks Chat, and the `model` to ask it for."""
    require(install.TENSORZERO)
    folder = tmp_path_factory.mktemp("tensorzero")
    config = f"""
        [gateway]
        disable_pseudonymous_usage_analytics = true
        observability.enabled = false
        [object_storage]
        type = "disabled"
        [models.claude]
        routing = ["a"]
        [models.claude.providers.a]
        type = "anthropic"
        model_name = "claude-sonnet-4-6"
        api_base = "http://127.0.0.1:{upstream_port}/v1/"
        api_key_location = "env::DUMMY_KEY"
    """
    (folder / "config.toml").write_text(config, encoding="utf-8")
    command = [install.TENSORZERO / "bin" / "python", HERE / "tensorzero_server.py"]
    env = {"DUMMY_KEY": "sk-provider-dummy", "TENSORZERO_DISABLE_PSEUDONYMOUS_USAGE_ANALYTICS": "1"}
    with running(command, folder / "url", folder, env):
        yield SimpleNamespace(url=(folder / "url").read_text(encoding="utf-8"), model="tensorzero::model_name::claude")
