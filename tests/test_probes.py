"""Whole probe runs against the sandbox and against small gateways made here."""

import json
import re
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import zstandard
from click.testing import CliRunner
from msgspec.structs import replace
from ports import reserved_port

from capkit import CapkitError, investigate, run_probes
from capkit.apis.prompt import Request
from capkit.cli import main
from capkit.config import Config, Replay, Route
from capkit.config.sections import Probe, Sandbox, Traffic
from capkit.findings import CODES
from capkit.probes import analysis, caching, sending
from capkit.probes.live import LIVE_PROBES
from capkit.probes.matrix import CAPABILITIES
from capkit.probes.trials import first_rows
from capkit.probes.wire import WIRE_PROBES
from capkit.sandbox import serve_gateway, serve_provider

SECRET = "zebra-confidential-7781"
PROVIDER_KEY = "sk-provider-9f8e7d6c5b4a"
NOWHERE = Route(api="messages", base_url="http://127.0.0.1:9", key_env="A_KEY_THAT_IS_NOT_SET")


def sandboxed(*capabilities, faults=(), api="messages", live=False, **more):
    return Config(sandbox=Sandbox(faults=faults, api=api), probe=Probe(capabilities=capabilities, live=live), **more)


def levels(probed, route="gateway"):
    return {(cell.capability, cell.level, cell.severity) for cell in probed.cells if cell.route == route}


def write_sample(path, rows=6, **fields):
    marker = {"type": "ephemeral", "ttl": "1h"}
    system = [{"type": "text", "text": f"{SECRET} rules. " * 400, "cache_control": marker}]
    tool = {"name": SECRET, "input_schema": {"type": "object", "properties": {SECRET: {"minLength": 2}}}}
    body = {"model": "claude-sonnet-4-6", "max_tokens": 50, "system": system, "tools": [tool], **fields}
    lines = [json.dumps(body | {"messages": [{"role": "user", "content": f"Hello {n}"}]}) for n in range(rows)]
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def post(url, body, **headers):
    headers = {"x-api-key": PROVIDER_KEY, "x-odd-name": PROVIDER_KEY, "anthropic-version": "2023-06-01", **headers}
    request = urllib.request.Request(f"{url}/v1/messages", json.dumps(body).encode(), headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


@contextmanager
def own_gateway(forward, *capabilities, **route):
    """A config for the wire test of a gateway whose behaviour is `forward(body, upstream_url)`, and its calls."""
    port, calls = reserved_port(), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            calls.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            status, data = forward(calls[-1], f"http://127.0.0.1:{port}")
            self.send_response(status)
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        gateway = Route(api="messages", base_url=f"http://127.0.0.1:{server.server_port}", **route)
        probe = Probe(upstream_port=port, capabilities=capabilities or ("cache_system",))
        try:
            yield Config(routes={"direct": NOWHERE, "gateway": gateway}, probe=probe), calls
        finally:
            server.shutdown()


def faithful(body, upstream):
    return post(upstream, body)


def canned(content, **usage):
    answer = {"id": "msg_1", "type": "message", "role": "assistant", "content": content, "stop_reason": "end_turn"}
    return 200, json.dumps(answer | {"usage": {"input_tokens": 9, "output_tokens": 2, **usage}}).encode()


def live_on(config, direct=None):
    """Live probes in place of the wire test, with the same server on both routes unless another is given."""
    routes = {"direct": (direct or config).routes["gateway"], "gateway": config.routes["gateway"]}
    return run_probes(Config(routes=routes, probe=Probe(capabilities=config.probe.capabilities)))


@contextmanager
def hosted(*capabilities, faults=(), clock=time.monotonic, **more):
    """Live probes over routes that capkit takes for real ones, the gateway under an alias."""
    with serve_provider(clock=clock) as provider, serve_gateway(provider.url, faults) as gateway:
        routes = {
            "direct": Route(api="messages", base_url=provider.url),
            "gateway": Route(api="chat", base_url=f"{gateway.url}/v1", model="claude"),
        }
        yield Config(routes=routes, probe=Probe(capabilities=capabilities), **more)


def test_every_capability_has_a_wire_probe_and_most_a_live_one():
    assert [probe.capability for probe in WIRE_PROBES] == list(CAPABILITIES)
    assert len({probe.capability for probe in LIVE_PROBES} & CAPABILITIES.keys()) == len(LIVE_PROBES) >= 20


@pytest.mark.parametrize("api", ["messages", "chat", "responses"])
@pytest.mark.slow
def test_a_faithful_gateway_loses_nothing_on_the_wire(api):
    probed = run_probes(sandboxed(api=api))
    assert not [finding for finding in probed.findings if finding.severity != "info"]
    assert len({name for name, level, _ in levels(probed) if level == "honoured"}) >= 47


@pytest.mark.parametrize("api", ["messages", "chat", "responses"])
@pytest.mark.slow
def test_a_faithful_gateway_is_equivalent_live(api):
    probed = run_probes(sandboxed(api=api, live=True))
    assert not probed.findings
    assert len({name for name, level, _ in levels(probed) if level == "equivalent"}) >= 24
    assert ("pause", "not_verified", None) in levels(probed)
    assert "equivalent" not in {level for _, level, _ in levels(probed, "direct")}


def test_a_model_that_caches_by_itself_is_sent_no_markers():
    config = sandboxed("cache_system", "cache_ttl_1h", live=True)
    probed = run_probes(
        replace(config, sandbox=Sandbox(faults=(), direct_api="chat"), probe=replace(config.probe, models=("gpt-5.4",)))
    )
    assert levels(probed, "direct") == {("cache_system", "honoured", None), ("cache_ttl_1h", "not_verified", None)}


@pytest.mark.parametrize(
    ("fault", "capability", "level"),
    [
        ("ttl-downgraded", "cache_ttl_1h", "accepted"),
        ("stream-usage-lost", "stream_usage", "accepted"),
        ("signature-dropped", "reasoning_signature", "accepted"),
        ("reasoning-not-replayed", "reasoning_signature", "round_tripped"),
        ("strict-dropped", "strict_tools", "accepted"),
        ("param-dropped", "parallel_limit", "accepted"),
        ("param-dropped", "stop_sequences", "accepted"),
        ("tool-calls-merged", "parallel_tools", "accepted"),
    ],
)
def test_live_probes_find_a_fault_from_answers_alone(fault, capability, level):
    assert (capability, level, "loss") in levels(
        run_probes(sandboxed(capability, faults=(fault,), api="chat", live=True))
    )


def test_a_dropped_beta_flag_shows_live_as_a_refusal_of_its_feature():
    probed = run_probes(sandboxed("beta_headers", faults=("beta-dropped",), live=True))
    assert levels(probed) == {("beta_headers", "rejected", "loss")}


def test_live_probes_never_accuse_on_what_they_cannot_see():
    faults = ("cache-usage-hidden", "reasoning-setting-lost")
    probed = run_probes(sandboxed("cache_system", "reasoning_effort", faults=faults, live=True))
    assert levels(probed) == {("cache_system", "not_verified", "review"), ("reasoning_effort", "accepted", None)}


def test_a_history_that_is_never_cached_is_not_blamed_on_the_later_system_message():
    probed = run_probes(sandboxed("later_system", faults=("marker-stripped",), live=True))
    assert levels(probed) == {("later_system", "not_verified", None)}


def test_nothing_is_held_against_a_route_where_the_baseline_shows_no_effect():
    too_short = Traffic(min_cache_tokens=100)
    probed = run_probes(sandboxed("cache_system", faults=("marker-stripped",), live=True, traffic=too_short))
    assert levels(probed) == {("cache_system", "not_verified", None)}


def test_a_server_that_says_the_same_to_everything_earns_no_more_than_accepted():
    answer = canned([{"type": "text", "text": "OK"}], cache_read_input_tokens=5000)
    with own_gateway(lambda *_: answer, "cache_system", "usage_totals", "no_added_prompt") as (config, _):
        assert {cell.level for cell in live_on(config).cells} == {"accepted"}


@pytest.mark.parametrize(("larger_bytes", "is_blind"), [(199, False), (200, True)])
def test_one_count_for_every_prompt_is_doubted_once_a_prompt_is_twice_another(larger_bytes, is_blind):
    def step(size_bytes):
        sent = Request("messages", {"messages": [{"role": "user", "content": "x" * size_bytes}]})
        call = SimpleNamespace(error=None, usage=SimpleNamespace(input_tokens=50))
        return SimpleNamespace(sent=sent, call=call, answer=SimpleNamespace(text="OK", tool_calls=()))

    steps = {("trial", "gateway"): [step(100), step(larger_bytes)]}
    assert bool(analysis._blind_groups(steps, "gateway")) == is_blind


@pytest.mark.parametrize(
    ("signature", "expected"), [("Ab3" * 12, ("equivalent", None)), ("", ("accepted", "loss"))], ids=["kept", "dropped"]
)
def test_a_signature_is_judged_live_although_the_model_calls_no_tool(signature, expected):
    def signing(signature):
        def answer(body, _):
            if '"signature"' in json.dumps(body) and signature not in json.dumps(body):
                return 400, b"{}"
            thinking = {"type": "thinking", "thinking": "Hm.", "signature": signature}
            return canned([thinking, {"type": "text", "text": f"{len(str(body))} characters."}])

        return own_gateway(answer, "reasoning_signature")

    with signing("Ab3" * 12) as (direct, _), signing(signature) as (config, _):
        assert levels(live_on(config, direct)) == {("reasoning_signature", *expected)}


@pytest.mark.parametrize(
    ("capability", "field"), [("tool_choice", "tool_choice"), ("structured_output", "output_config")]
)
def test_a_dropped_setting_is_found_live_from_the_answers_that_break_it(capability, field):
    def dropping(*names):
        def forward(body, _):
            return post(provider.url, {name: value for name, value in body.items() if name not in names})

        return own_gateway(forward, capability)

    with serve_provider() as provider, dropping() as (direct, _), dropping(field) as (config, _):
        assert levels(live_on(config, direct)) == {(capability, "accepted", "loss")}


def test_stripped_markers_and_hidden_counters_each_keep_to_one_code():
    names = ("cache_system", "cache_breakpoint", "cache_conversation")
    stripped = run_probes(sandboxed(*names, faults=("marker-stripped",)))
    hidden = run_probes(sandboxed(*names, faults=("cache-usage-hidden",), live=True))
    assert [finding.code for finding in stripped.findings] == ["cache_not_delivered"] * 3
    assert [finding.code for finding in hidden.findings] == ["cache_unreported"]


def test_a_fee_is_honoured_but_not_equivalent():
    with hosted("cache_system") as config:
        assert levels(run_probes(config)) == {("cache_system", "equivalent", None)}
        with_fee = replace(config.routes["gateway"], prices={"fee_percent": 20})
        probed = run_probes(replace(config, routes=config.routes | {"gateway": with_fee}))
    assert levels(probed) == {("cache_system", "honoured", None)}
    assert probed.cells[-1].evidence.endswith("cost 1.20 times as much as on the baseline.")
    assert not probed.simulated


def test_the_cost_model_prices_a_lost_cache_as_the_counters_do():
    probed = run_probes(sandboxed("cache_system", faults=("marker-stripped",), live=True))
    billed = probed.run.calls.query("workload == 'cache_system'").groupby("route")["cost_usd"].sum()
    modelled = float(re.search(r"cost ([\d.]+) times", probed.findings[0].message)[1])
    assert modelled == pytest.approx(billed["gateway"] / billed["direct"], rel=0.02)
    assert modelled > 2


@pytest.mark.parametrize(
    ("faults", "expected"), [((), ("equivalent", None)), (("ttl-downgraded",), ("accepted", "loss"))]
)
def test_waiting_shows_whether_an_entry_outlives_five_minutes(faults, expected, monkeypatch):
    skipped_s, wall = [], time.time
    monkeypatch.setattr(sending, "_wait_until", lambda moment_s: skipped_s.append(moment_s - wall()))
    monkeypatch.setattr(time, "time", lambda: wall() + sum(skipped_s))
    with hosted("cache_ttl_1h", faults=faults, clock=lambda: time.monotonic() + sum(skipped_s)) as config:
        probed = run_probes(replace(config, probe=replace(config.probe, wait_for_expiry=True)))
    assert skipped_s == [pytest.approx(caching.EXPIRY_WAIT_S, abs=10)]
    assert levels(probed) == {("cache_ttl_1h", *expected)}
    assert all("of 10 later calls" in cell.evidence for cell in probed.cells)  # five of them after the wait


def test_the_cap_holds_across_stages_and_the_run_resumes(tmp_path):
    with hosted("truncation", "no_output_cap", replay=Replay(max_usd=0.1)) as config:
        stopped = run_probes(config, run_dir=tmp_path / "run")
        paid = (tmp_path / "run/live/first/calls.jsonl").read_bytes()
        resumed = run_probes(replace(config, replay=Replay()), run_dir=tmp_path / "run")
    assert 0 < stopped.spent_usd <= 0.1
    assert not stopped.run.manifest.complete
    assert levels(stopped) == {("truncation", "equivalent", None), ("no_output_cap", "not_verified", None)}
    assert levels(resumed) == {("truncation", "equivalent", None), ("no_output_cap", "equivalent", None)}
    assert (tmp_path / "run/live/first/calls.jsonl").read_bytes() == paid
    assert (stopped.run.origin[:9], resumed.run.origin[:7]) == ("A new run", "Resumed")


def test_live_probes_ask_for_a_price_before_spending():
    with hosted("truncation") as config, pytest.raises(CapkitError, match="No price is known"):
        run_probes(replace(config, probe=replace(config.probe, models=("house-model",))))


def test_the_wire_test_needs_no_key_or_price_and_one_route_is_enough():
    with own_gateway(faithful) as (config, _):
        probe = replace(config.probe, models=("house-model",))
        probed = run_probes(Config(routes={"mine": config.routes["gateway"]}, probe=probe, replay=Replay(max_usd=0)))
    assert levels(probed, "mine") == {("cache_system", "honoured", None)}
    assert probed.simulated


def test_a_gateway_that_points_elsewhere_gets_one_canary_and_nothing_more(tmp_path):
    with (
        serve_provider() as real,
        own_gateway(lambda body, _: post(real.url, body)) as (config, calls),
        pytest.raises(CapkitError, match=rf"(?s)did not come from.*:{config.probe.upstream_port}.*fallbacks off"),
    ):
        run_probes(config, write_sample(tmp_path / "s.jsonl"))
    assert len(calls) == 1
    assert calls[0]["max_tokens"] <= 32


@pytest.mark.parametrize("leak", ["on 529", "on 400", "with a bad key", "one call in five", "for one model"])
def test_no_row_of_the_sample_reaches_a_gateway_that_can_leak(leak, tmp_path):
    def forward(body, upstream):
        status, data = post(upstream, body)
        if leak == "with a bad key" and status == 429:
            return 401, b"{}"
        spread = leak == "one call in five" and len(calls) >= 5
        if spread or leak == f"on {status}" or (leak == "for one model" and "opus" in body["model"]):
            return post(real.url, json.loads(json.dumps(body).replace("SANDBOX:", "")))
        return status, data

    sample = write_sample(tmp_path / "s.jsonl")
    rare = {"model": "claude-opus-4-6", "max_tokens": 9, "messages": [{"role": "user", "content": SECRET}]}
    sample.write_text(f"{sample.read_text(encoding='utf-8')}\n{json.dumps(rare)}", encoding="utf-8")
    with (
        serve_provider() as real,
        own_gateway(forward) as (config, calls),
        pytest.raises(CapkitError, match="fallbacks off"),
    ):
        run_probes(config, sample)
    assert SECRET not in json.dumps(calls)


@pytest.mark.parametrize("foreign", [canned([]), (200, b'{"reply": "Hello"}'), (401, b"{}")])
def test_any_trace_of_another_provider_stops_the_run_midway(foreign):
    with (
        own_gateway(lambda body, url: foreign if len(calls) > 2 else post(url, body), "same_model") as (config, calls),
        pytest.raises(CapkitError, match="fallbacks off"),
    ):
        run_probes(config)
    assert len(calls) == 3


def test_a_gateway_that_drops_tool_calls_and_ids_is_not_taken_for_another_provider():
    def forward(body, upstream):
        answer = json.loads(post(upstream, body | {"stream": False})[1])
        return canned([block for block in answer["content"] if block["type"] == "text"])

    with own_gateway(forward, "parallel_tools", "tool_choice") as (config, _):
        assert ("parallel_tools", "accepted", "loss") in levels(run_probes(config))


@pytest.mark.parametrize("failures", [1, 2])
def test_a_hiccup_is_no_loss(failures):
    def forward(body, upstream):
        flaky = "tool_result" in json.dumps(body) and not body.get("stream")
        return (500, b"{}") if flaky and calls.count(body) <= failures else post(upstream, body)

    with own_gateway(forward, "tool_errors") as (config, calls):
        assert [finding.severity for finding in run_probes(config).findings] == ["review"] * (failures - 1)


def test_the_request_diff_sees_headers_and_order_and_nothing_of_the_routes_own():
    def request_lines(forward):
        own = {"headers": {"anthropic-beta": "ours", "x-odd-name": "1"}, "body": {"routing": "cheap"}}
        with own_gateway(forward, "tool_schema", "beta_headers", "whole_prompt", **own) as (config, _):
            probed = run_probes(config)
        lines = probed.diffs[probed.diffs["side"] == "request"]
        return set(zip(lines["verdict"], lines["path"], strict=True)), {f.code for f in probed.findings}

    def harmless(body, upstream):
        return post(upstream, {k: v for k, v in body.items() if k != "routing"}, **{"anthropic-beta": "ours"})

    def meddling(body, upstream):
        body = json.loads(json.dumps(body | {"system": body.get("system", [])[::-1]}, sort_keys=True))
        return post(upstream, body, **{"anthropic-version": "2023-01-01", "x-team": "a"})

    assert request_lines(harmless) == (set(), set())
    lines, codes = request_lines(meddling)
    assert codes == {"schema_altered", "field_lost", "content_dropped", "value_changed"}
    assert lines >= {
        ("lost", "root['headers']['anthropic-beta']"),
        ("changed", "root['headers']['anthropic-version']"),
        ("added", "root['headers']['x-team']"),
        ("changed", "root['system'][1]['text']"),
        ("changed", "root['tools'][0]['input_schema']"),
    }


def test_omitted_defaults_are_harmless_and_a_changed_value_is_shown(tmp_path):
    def forward(body, upstream):
        text = json.dumps({name: value for name, value in body.items() if name not in ("thinking", "tool_choice")})
        return post(upstream, json.loads(text.replace(', "ttl": "5m"', "").replace('"top_k": 5', '"top_k": 1')))

    choice = {"type": "auto", "disable_parallel_tool_use": False}
    sample = write_sample(tmp_path / "s.jsonl", 2, top_k=5, thinking={"type": "disabled"}, tool_choice=choice)
    sample.write_text(sample.read_text(encoding="utf-8").replace('"1h"', '"5m"'), encoding="utf-8")
    with own_gateway(forward) as (config, _):
        findings = run_probes(config, sample).findings
    assert [(f.code, f.severity, f.path) for f in findings] == [("value_changed", "review", "root['top_k']")]


@pytest.mark.parametrize(("limit", "severity"), [(4096, "review"), (1024, "loss")])
def test_the_limit_that_a_translator_has_to_fill_in_is_a_loss_only_if_it_is_low(limit, severity):
    def forward(body, upstream):
        own = body.get("max_tokens") or body.get("max_completion_tokens")
        return post(upstream, {"model": body["model"], "messages": body["messages"], "max_tokens": own or limit})

    with own_gateway(forward, "no_output_cap") as (config, _):
        config.routes["gateway"] = replace(config.routes["gateway"], api="chat")
        assert levels(run_probes(config)) == {("no_output_cap", "accepted", severity)}


def test_the_manual_lists_every_code():
    manual = (Path(__file__).parents[1] / "docs" / "probes.md").read_text(encoding="utf-8")
    assert not {one.code for one in CAPABILITIES.values() if f"`{one.code}`" not in manual}


def test_a_gateway_that_is_down_is_named_and_the_same_folder_then_serves(tmp_path):
    down = [True]
    with own_gateway(lambda body, upstream: (502, b"") if down else post(upstream, body)) as (config, _):
        with pytest.raises(CapkitError, match=r"`gateway`.*failed its canary: HTTP 502"):
            run_probes(config, run_dir=tmp_path / "run")
        down.clear()
        assert levels(run_probes(config, run_dir=tmp_path / "run")) == {("cache_system", "honoured", None)}


def test_a_refusal_is_a_loss_only_where_the_baseline_takes_the_request():
    def forward(body, upstream):
        return (400, b"{}") if "tools" in body else (503, b"{}") if "system" in body else post(upstream, body)

    with own_gateway(forward, "strict_tools", "cache_system") as (config, _):
        assert levels(run_probes(config)) == {
            ("strict_tools", "rejected", "loss"),
            ("cache_system", "not_verified", None),
        }


def test_the_sample_shows_what_never_arrives_and_what_that_costs(tmp_path):
    def forward(body, upstream):
        sent = json.loads(json.dumps(body).replace(', "ttl": "1h"', "").replace('"minLength": 2', ""))
        sent = {name: value for name, value in sent.items() if name not in ("top_k", "top_p")}
        status, data = post(upstream, sent | {"api_key": PROVIDER_KEY})
        return status, data.replace(b"cache_creation", b"hidden")

    sample, folder = write_sample(tmp_path / "s.jsonl", top_k=5, top_p=1), tmp_path / "run"
    with own_gateway(forward) as (config, calls):
        config = replace(config, traffic=Traffic(calls_per_day=200))
        probed = run_probes(config, sample, folder)
        sent = len(calls)
        assert run_probes(config, sample, folder).findings == probed.findings
        assert run_probes(Config(), None, folder).cells == probed.cells
        assert len(calls) == sent
        with pytest.raises(CapkitError, match="the sample changed"):
            run_probes(config, write_sample(tmp_path / "other.jsonl"), folder)

    losses = [finding for finding in probed.findings if finding.severity == "loss"]
    assert [f.monthly_usd > 1 for f in losses if f.code == "cache_ttl_downgraded" and f.monthly_usd] == [True]
    assert [(f.count, f.of) for f in losses if f.code == "schema_altered"] == [(6, 6)]
    assert [f.path for f in losses if "top_" in (f.path or "")] == ["root['top_k']"]  # a top_p of 1 is the default

    for name in ("summary.json", "matrix.csv", "differences.csv"):
        assert SECRET not in (folder / name).read_text(encoding="utf-8")
    with zstandard.open(folder / "wire/upstream.jsonl.zst") as file:
        stored = file.read() + b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert SECRET.encode() in stored
    assert PROVIDER_KEY.encode() not in stored


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (sandboxed("cache_sytem"), "Did you mean `cache_system`"),
        (Config(routes={"direct": NOWHERE}), "there is only one"),
        (
            Config(routes={"a": replace(NOWHERE, model="m"), "b": NOWHERE}, probe=Probe(models=("x", "y"))),
            "one `model`",
        ),
    ],
)
def test_bad_settings_are_refused_before_anything_is_made(config, message, tmp_path):
    with pytest.raises(CapkitError, match=message):
        run_probes(config)
    assert not list(tmp_path.iterdir())


def test_compare_shows_what_an_upgrade_broke(tmp_path):
    def compare(*names):
        return CliRunner().invoke(main, ["compare", *(str(tmp_path / name) for name in names)])

    for name, faults in {"old": ("strict-dropped",), "new": ("ttl-downgraded",)}.items():
        run_probes(sandboxed("strict_tools", "cache_ttl_1h", "images", faults=faults), run_dir=tmp_path / name)
    run_probes(sandboxed("strict_tools", api="chat"), run_dir=tmp_path / "chat")
    upgrade = compare("old", "new/summary.json")
    assert upgrade.exit_code == 1
    assert upgrade.output.startswith("regressed   gateway claude-sonnet-4-6 cache_ttl_1h: honoured -> accepted.")
    assert upgrade.output.endswith("2 regressed, 2 improved\n")
    assert (compare("old", "old").exit_code, compare("old", "old").output) == (0, "No cell changed.\n")
    assert "2 improved" in compare("old", "chat").output  # the remedy may be another API
    assert [compare("old", other).exit_code for other in ("old/probe.json", "missing")] == [2, 2]


def test_the_notebook_shows_the_matrix_and_no_text_of_the_sample(run_notebook, tmp_path):
    notebook = run_notebook("probe", tmp_path, sample=write_sample(tmp_path / "s.jsonl"), run_dir=tmp_path / "run")
    summary = json.loads((tmp_path / "run/summary.json").read_text(encoding="utf-8"))
    matrix = {(cell["route"], cell["capability"]): cell["level"] for cell in summary["matrix"]}
    assert summary["simulated"] is True
    assert (matrix["direct", "cache_system"], matrix["gateway", "cache_system"]) == ("honoured", "accepted")
    page = json.dumps(notebook)
    assert "Simulated" in page
    assert "accepted, lost" in page
    assert SECRET not in page
    first_screen = next(json.dumps(cell.outputs) for cell in notebook.cells if cell.get("outputs"))
    assert "Route gateway loses the prompt cache" in first_screen
    assert "A new run" in first_screen

    again = run_probes(Config(), None, tmp_path / "run")
    assert json.loads((tmp_path / "run/summary.json").read_text(encoding="utf-8")) == summary
    assert again.run.origin.startswith("Nothing was sent")
    assert {len(finding.rows) for finding in again.findings if "6 of the 6" in finding.message} == {6}


def test_the_notebook_runs_live_probes_and_uses_only_documented_names(run_notebook, tmp_path):
    settings = '[probe]\nlive = true\ncapabilities = ["cache_system", "truncation", "pause"]'
    (tmp_path / "capkit.toml").write_text(settings, encoding="utf-8")
    notebook = run_notebook("probe", tmp_path)
    assert "times as much as on the baseline" in json.dumps(notebook)
    source = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    manual = (Path(__file__).parents[1] / "docs" / "probes.md").read_text(encoding="utf-8")
    names = set(re.findall(r"\b(?:capkit|probes|sent|followed|probed)\.(\w+)", source)) - {"show", "toml"}
    probed = run_probes(sandboxed("images"))
    for frame in (probed.matrix, probed.diffs, probed.sample.arrivals):
        names.update(frame.columns)
    assert not {name for name in names if not re.search(rf"`[\w.]*\b{name}\b", manual)}


def counting(tokens):
    return lambda body, _: canned([{"type": "text", "text": json.dumps(body["messages"])}], input_tokens=tokens)


@pytest.mark.parametrize(
    ("base", "added", "codes"),
    [(10, 20, []), (100, 23, []), (100, 24, ["prompt_inflated"]), (100, 30, ["prompt_inflated"])],
)
def test_a_probe_and_a_replay_give_one_answer_on_added_tokens(base, added, codes, tmp_path):
    with (
        own_gateway(counting(base)) as (direct, _),
        own_gateway(counting(base + added), "no_added_prompt") as (config, _),
    ):
        probed = live_on(config, direct)
        routes = {"direct": direct.routes["gateway"], "gateway": config.routes["gateway"]}
        replayed = investigate(write_sample(tmp_path / "s.jsonl", system="Be brief."), Config(routes=routes))
    for findings in (probed.findings, replayed.findings):
        assert [finding.code for finding in findings if finding.severity == "loss"] == codes


@pytest.mark.parametrize(
    ("fault", "lost"),
    [
        ("affinity-lost", {"cache_affinity"}),
        ("system-hoisted", {"later_system"}),
        ("ttl-downgraded", {"cache_ttl_1h"}),
        ("marker-stripped", {"cache_system", "cache_messages"}),
    ],
)
def test_a_cache_fault_is_reported_in_the_cell_that_asks_about_it(fault, lost):
    names = ("cache_system", "cache_messages", "cache_affinity", "later_system", "cache_ttl_1h")
    probed = run_probes(sandboxed(*names, faults=(fault,), live=True))
    assert {name for name, _, severity in levels(probed) if severity} == lost
    calls = probed.run.calls
    for finding in probed.findings:
        assert set(calls.loc[calls["row"].isin(finding.rows), "workload"]) <= lost
        assert len(finding.rows) > len(finding.examples)
        assert finding.remedy == CODES[finding.code].remedy


def answering(output_tokens, stop="end_turn"):
    """A gateway whose output count is a function of the request."""

    def forward(body, _):
        size = len(json.dumps(body))
        status, data = canned([{"type": "text", "text": "1 2 3"}], input_tokens=size, output_tokens=output_tokens(body))
        return status, data.replace(b"end_turn", stop.encode())

    return forward


@pytest.mark.parametrize(
    ("capability", "direct", "routed", "expected"),
    [
        ("truncation", (16, "max_tokens"), (20, "end_turn"), ("accepted", None)),  # OVERRUN_SHARE, as in a replay
        ("truncation", (16, "max_tokens"), (21, "end_turn"), ("accepted", "loss")),
        ("truncation", (16, "max_tokens"), (21, "max_tokens"), ("accepted", "loss")),
        ("no_output_cap", (2000, "end_turn"), (1800, "max_tokens"), ("accepted", None)),  # CUT_SHARE
        ("no_output_cap", (2000, "end_turn"), (1799, "max_tokens"), ("accepted", "loss")),
        ("no_output_cap", (2000, "end_turn"), (1024, "end_turn"), ("accepted", None)),  # LONG_ANSWER_TOKENS
        ("no_output_cap", (2000, "end_turn"), (1025, "end_turn"), ("equivalent", None)),
    ],
)
def test_output_limits_at_each_boundary(capability, direct, routed, expected):
    with (
        own_gateway(answering(lambda _: direct[0], direct[1])) as (baseline, _),
        own_gateway(answering(lambda _: routed[0], routed[1]), capability) as (config, _),
    ):
        assert levels(live_on(config, baseline)) == {(capability, *expected)}


@pytest.mark.parametrize(("high", "level"), [(125, "accepted"), (126, "equivalent")])
def test_effort_shows_only_in_clearly_longer_answers(high, level):
    forward = answering(lambda body: high if body.get("output_config") == {"effort": "high"} else 100)
    with own_gateway(forward, "reasoning_effort") as (config, _):
        assert levels(live_on(config)) == {("reasoning_effort", level, None)}


def test_one_refused_entry_hides_no_other_and_the_samples_losses_come_first(tmp_path):
    def forward(body, upstream):
        if "billing_policy" in body:
            return 400, b"{}"
        return post(upstream, {name: value for name, value in body.items() if name not in ("inference_geo", "top_k")})

    with own_gateway(forward, "request_fields") as (config, _):
        probed = run_probes(config, write_sample(tmp_path / "s.jsonl", 2, top_k=5))
    findings = [finding for finding in probed.findings if finding.severity != "info"]
    assert [(finding.severity, finding.path, finding.workloads) for finding in findings] == [
        ("loss", "root['top_k']", ("default",)),
        ("loss", "root['inference_geo']", ()),
        ("review", None, ()),
    ]
    assert findings[2].message.startswith("A request with `billing_policy = ")
    probes = {call.row.id: call.request for run in probed.run.probing for call in run.calls}
    assert all("top_k" in probes[row] for row in findings[0].probes) and findings[0].probes
    assert all("inference_geo" in probes[row] for row in findings[1].probes) and findings[1].probes


def test_a_route_that_refuses_the_whole_sample_still_gets_its_report(tmp_path):
    def forward(body, upstream):
        sent = {name: value for name, value in body.items() if name != "temperature"}
        return (400, b"{}") if SECRET in json.dumps(body) else post(upstream, sent)

    with own_gateway(forward, "temperature") as (config, _):
        probed = run_probes(config, write_sample(tmp_path / "s.jsonl", 12))
    assert probed.run.manifest.complete
    assert [(f.code, f.severity) for f in probed.findings] == [("errors_higher", "loss"), ("field_lost", "loss")]


@pytest.mark.parametrize(
    ("model", "api", "refused"),
    [
        ("claude-haiku-4-5", "messages", r'"adaptive"|"effort"|"role": "system"'),
        ("claude-opus-5-5", "messages", r'budget_tokens|"type": "tool"|"temperature"'),
        ("gpt-5.6", "chat", r'"max_tokens"|"max_completion_tokens": \d\d\b|(?=.*"tools")(?!.*_effort": "none")^'),
    ],
)
def test_live_probes_ask_a_model_only_what_it_accepts(model, api, refused):
    routes = {name: replace(NOWHERE, api=api) for name in ("direct", "gateway")}
    rows = first_rows(LIVE_PROBES, [model], Config(routes=routes), "nonce")
    assert not [row.id for row in rows if re.search(refused, json.dumps(row.request))]
    assert {"parallel_tools", "truncation", "structured_output"} <= {row.workload for row in rows}
    assert ("reasoning_signature" in {row.workload for row in rows}) == (api == "messages")
