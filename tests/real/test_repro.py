"""A reproduction, run with bash and curl against real Portkey, shows its loss."""

import json
import os
import subprocess
from pathlib import Path

from click.testing import CliRunner

from capkit import load_config, run_probes
from capkit.cli import main
from capkit.sandbox import serve_provider


def reproduce(code, naming):
    """Run the script whose finding has these words. Returns what it sent, the provider's side, and what came back."""
    assert CliRunner().invoke(main, ["repro", "run", code, "-o", "out"]).exit_code == 0
    (script,) = (path for path in Path("out").glob(f"{code}-*.sh") if naming in path.read_text())
    with serve_provider(record=True) as provider:
        env = {"PATH": os.environ["PATH"], "GATEWAY_KEY": "dummy", "HEADER_X_PORTKEY_CUSTOM_HOST": f"{provider.url}/v1"}
        done = subprocess.run(["bash", script], env=env, capture_output=True, text=True, timeout=20, check=True)
    (exchange,) = provider.exchanges
    return script.read_text().split("JSON")[1], exchange, json.loads(done.stdout.partition("\n\n")[2])


def test_reproductions_show_what_portkey_loses(portkey, upstream_port):
    headers = portkey.headers(f"http://127.0.0.1:{upstream_port}") | {"authorization": "Bearer dummy"}
    lines = ["[probe]", f"upstream_port = {upstream_port}"]
    lines += ['capabilities = ["cache_ttl_1h", "cache_messages", "refusal", "request_fields"]']
    lines += ["[routes.portkey]", 'api = "chat"', f'base_url = "{portkey.url}/v1"', "[routes.portkey.headers]"]
    Path("capkit.toml").write_text("\n".join(lines + [f'{name} = "{value}"' for name, value in headers.items()]))
    run_probes(load_config("capkit.toml"), None, "run")

    sent, exchange, _ = reproduce("cache_ttl_downgraded", "(`cache_ttl_1h`)")
    assert '"ttl": "1h"' in sent
    assert b"cache_control" in exchange.raw
    assert b"ttl" not in exchange.raw

    _, exchange, answer = reproduce("stop_reason_collapsed", "(`refusal`)")
    assert json.loads(exchange.response)["stop_reason"] == "refusal"
    assert answer["choices"][0]["finish_reason"] == "stop"

    # Only a call with many entries of the corpus shows this one.
    sent, exchange, _ = reproduce("cache_not_delivered", "One entry of")
    assert "cache_control" in sent
    assert "tool_calls" not in sent
    assert b"cache_control" not in exchange.raw
