"""`capkit repro` writes scripts that show a finding, and that hold nothing of the user's."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner
from json_lines import write_lines
from msgspec.structs import replace

from capkit import investigate, run_probes
from capkit.cli import main
from capkit.config import Config, Route
from capkit.config.sections import Probe, Sandbox
from capkit.findings import Finding
from capkit.probes import repro
from capkit.probes.live import LIVE_PROBES
from capkit.probes.wire import WIRE_PROBES
from capkit.sandbox import serve_gateway, serve_provider

PRIVATE = "Zebulon owes the quartermaster."
FAULTS = ("ttl-downgraded", "prompt-injected", "stop-reason-collapsed", "response-cached")


def write(run_dir, code, *more):
    result = CliRunner().invoke(main, ["repro", str(run_dir), code, "-o", "out", *more])
    return result, sorted(Path("out").glob(f"{code}-*.sh"))


def run(script, **variables):
    env = {"PATH": os.environ["PATH"], "GATEWAY_KEY": "sk-dummy", **variables}
    return subprocess.run(["bash", script], env=env, capture_output=True, text=True, timeout=20, check=False)


def through(script, switches):
    """The requests that the provider gets from a script, behind a gateway with these faults."""
    with serve_provider(record=True, pace=0) as provider, serve_gateway(provider.url, switches) as gateway:
        done = run(script, GATEWAY_URL=f"{gateway.url}/v1/chat/completions")
        assert "200 OK" in done.stdout, done
        return [exchange.raw.decode() for exchange in provider.exchanges]


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    marked = {"type": "text", "text": f"{PRIVATE} " * 300, "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    request = {"model": "claude-sonnet-4-6", "max_tokens": 64, "system": [marked]}
    rows = [{"request": request | {"messages": [{"role": "user", "content": f"{PRIVATE} {n}"}]}} for n in range(8)]
    return write_lines(tmp_path_factory.mktemp("sample") / "s.jsonl", rows)


@pytest.fixture(scope="module")
def wire(sample, tmp_path_factory):
    capabilities = ("cache_ttl_1h", "no_added_prompt", "refusal", "fresh_answers")
    config = Config(sandbox=Sandbox(faults=FAULTS, api="chat", pace=0), probe=Probe(capabilities=capabilities))
    return run_probes(config, sample, tmp_path_factory.mktemp("wire"))


def test_the_script_shows_the_loss_and_a_faithful_gateway_does_not(wire):
    result, (script,) = write(wire.path, "cache_ttl_downgraded")
    assert result.exit_code == 0
    assert ['"1h"' in raw for raw in through(script, ["ttl-downgraded"]) + through(script, [])] == [False, True]
    text = script.read_text()
    assert all(f"# {heading}: " in text for heading in ("Expected", "Arrived", "Gateway version"))
    assert "Gateway version: not reported" in text


def test_neither_the_rows_nor_the_gateways_own_prompt_are_written(wire):
    for code in {finding.code for finding in wire.findings}:
        write(wire.path, code)
    text = "".join(path.read_text() for path in Path("out").iterdir())
    assert "Zebulon" not in text
    assert "acceptable use policy" not in text
    assert f'"{repro.HIDDEN}"' in next(Path("out").glob("prompt_inflated-1*.sh")).read_text()


def test_a_loss_in_the_answer_comes_with_the_providers_answer(wire):
    write(wire.path, "stop_reason_collapsed")
    assert json.loads(next(Path("out").glob("*.json")).read_text())["stop_reason"] == "refusal"


def test_a_finding_that_takes_several_calls_gets_them_all(wire):
    _, (script,) = write(wire.path, "response_cached")
    assert (len(through(script, ["response-cached"])), len(through(script, []))) == (1, 2)


def test_a_replay_gets_the_probe_for_its_code_unrun(sample):
    sandbox = Sandbox(faults=("ttl-downgraded",), api="chat", pace=0)
    investigate(sample, Config(sandbox=sandbox), run_dir="replay")
    summary = json.loads(Path("replay/summary.json").read_text())
    finding = {"route": "gateway", "severity": "loss", "message": "Made up."}
    summary["findings"] += [finding | {"code": code} for code in ("cache_ttl_downgraded", "errors_higher")]
    Path("replay/summary.json").write_text(json.dumps(summary))

    _, (script, *_) = write("replay", "cache_ttl_downgraded")
    assert "NOT RUN" in script.read_text()
    assert "Zebulon" not in script.read_text()
    assert ['"1h"' in raw for raw in through(script, ["ttl-downgraded"]) + through(script, [])] == [False, True]
    result, scripts = write("replay", "errors_higher")
    assert (result.exit_code, scripts) == (2, [])
    assert "No synthetic request shows this" in result.output


def test_every_stand_in_is_a_probe():
    assert {row[2] for row in repro._STAND_INS} <= {probe.capability for probe in (*LIVE_PROBES, *WIRE_PROBES)}


def test_what_cannot_run_exits_with_2(wire, tmp_path):
    for folder, code, words in ((wire.path, "cache_ttl", "cache_ttl_downgraded"), (tmp_path, "x", "holds no run")):
        result, _ = write(folder, code)
        assert (result.exit_code, words in result.output) == (2, True)


def test_text_stays_text_and_secrets_become_variables(wire):
    hostile = "'\"$(touch made) `touch made`\ntouch made\nJSON\n"
    call = replace(wire.run.probing[0].calls[0], api="chat", headers={"x-litellm-version": f"1.2{hostile}"})
    body = {"model": "gpt-5.4", "messages": [{"role": "user", "content": hostile}]}
    case = repro.Case(call, {"anthropic-beta": "$(touch made)'"}, [body], {"Arrived": hostile}, (hostile,))
    headers = {"x-provider": "anthropic", "x-`team`": "T0ps3cret", "x-api-token": "hunter"}
    route = Route(api="chat", base_url="http://gateway", headers=headers)
    script = repro._script(Finding("field_lost", "g", "loss", hostile), case, "http://host/$(touch made)", route)
    Path("s.sh").write_text(script)
    assert "Gateway version: 1.2" in script
    assert "T0ps3cret" not in script
    assert "hunter" not in script

    with serve_provider(record=True, pace=0) as provider:
        url = f"{provider.url}/v1/chat/completions"
        assert "HEADER_X__TEAM_" in run("s.sh", GATEWAY_URL=url).stderr
        run("s.sh", GATEWAY_URL=url, HEADER_X__TEAM_="$(touch made)", HEADER_X_API_TOKEN="a")
    (exchange,) = provider.exchanges
    assert json.loads(exchange.raw) == body
    assert {("x-provider", "anthropic"), ("x-`team`", "$(touch made)")} <= set(exchange.headers)
    assert not Path("made").exists()
    assert "GATEWAY_URL:?" in repro._script(Finding("field_lost", "g", "loss", ""), case, "http://host/***/v1", None)
