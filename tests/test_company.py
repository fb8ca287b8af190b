"""Several providers on one route: `for` tables, rows without a baseline, and `capkit plan`."""

import json
from collections import Counter
from contextlib import nullcontext

import pytest
from aiohttp import web
from click.testing import CliRunner
from company import BEDROCK, CLAUDE, GEMINI, GPT, company_log
from json_lines import write_lines
from scripted import fine, serve

import capkit
from capkit.apis.clouds import is_foreign
from capkit.apis.requests import stored_state
from capkit.cli import main
from capkit.config import Config, Route
from capkit.config.sections import Sandbox
from capkit.errors import CapkitError
from capkit.logs.sampling import sample_logs
from capkit.replay import send
from capkit.replay.prepare import routes_of
from capkit.sample import parse_row, read_sample

ASK = [{"role": "user", "content": "Hi"}]
REQUESTS = {
    CLAUDE: {"model": CLAUDE, "max_tokens": 300, "system": "Rules", "messages": ASK},
    GPT: {"model": GPT, "max_completion_tokens": 300, "messages": ASK},
    GEMINI: {"model": GEMINI, "contents": [{"parts": [{"text": "Hi"}]}], "generationConfig": {"maxOutputTokens": 300}},
    BEDROCK: {
        "modelId": BEDROCK,
        "messages": [{"role": "user", "content": [{"text": "Hi"}]}],
        "inferenceConfig": {"maxTokens": 300},
    },
}
ANTHROPIC = '[routes.direct]\napi = "messages"\nbase_url = "{url}/anthropic"\nkey_env = "ANTHROPIC"\n'
GATEWAY = '[routes.gateway]\napi = "chat"\nbase_url = "{url}/gateway"\n'
TABLES = """
[routes.direct.for."gpt-*"]
api = "chat"
base_url = "{url}/openai"
key_env = "OPENAI"
[routes.direct.for."gemini-*"]
api = "gemini"
base_url = "{url}/google"
key_env = "GOOGLE"
[routes.direct.for."*.anthropic.*"]
api = "converse"
base_url = "{url}/aws"
key_env = "AWS"
"""


@pytest.fixture(autouse=True)
def _keys(monkeypatch):
    for name in ("ANTHROPIC", "OPENAI", "GOOGLE", "AWS"):
        monkeypatch.setenv(name, f"key-of-{name.lower()}")


def study(tmp_path, toml, url="http://127.0.0.1:1", requests=REQUESTS):
    rows = [{"workload": model, "request": body} for model, body in requests.items() for _ in range(4)]
    (tmp_path / "capkit.toml").write_text(toml.replace("{url}", url), encoding="utf-8")
    return read_sample(write_lines(tmp_path / "s.jsonl", rows)), capkit.load_config()


def test_each_row_reaches_only_its_own_provider_with_its_own_key(tmp_path):
    with serve() as server:
        run = send(*study(tmp_path, ANTHROPIC + TABLES + GATEWAY, server.url), repeat=False)
    keys = {
        (seen.route, value[-12:].rpartition("-")[2])
        for seen in server.seen
        for value in seen.headers.values()
        if "key-of" in value
    }
    assert keys == {(name, name) for name in ("anthropic", "openai", "google", "aws")}
    assert Counter(seen.route for seen in server.seen) == {
        "gateway": 16,
        "anthropic": 4,
        "openai": 4,
        "google": 4,
        "aws": 4,
    }
    assert {seen.body["model"] for seen in server.seen if seen.route == "gateway"} == REQUESTS.keys()
    apis = {call.model: call.api for call in capkit.load_run(run.path).calls if call.route == "direct"}
    assert apis == {CLAUDE: "messages", GPT: "chat", GEMINI: "gemini", BEDROCK: "converse"}


def test_a_row_without_a_baseline_is_sent_nowhere_and_the_first_screen_counts_it(tmp_path, run_notebook):
    with serve() as server:
        study(tmp_path, ANTHROPIC + GATEWAY + "[traffic]\ncalls_per_day = 100", server.url)
        notebook = run_notebook("replay", tmp_path, sample="s.jsonl", run_dir="run")
    assert {seen.body["model"] for seen in server.seen} == {CLAUDE}
    summary = json.loads((tmp_path / "run" / "summary.json").read_bytes())
    assert sum(summary["skipped"].values()) == 12
    assert summary["routes"]["direct"]["monthly_usd"] > 0 and summary["routes"]["gateway"]["priced_share"] == 0.25
    assert "This covers 4 of 16 rows" in str(notebook) and "That leaves out 75% of the calls" in str(notebook)


@pytest.mark.parametrize(
    "mapping", [f'models = {{ "{GPT}" = "{CLAUDE}" }}', '[routes.direct.for."gpt*"]\nmodel = "claude-haiku-4-5"']
)
def test_the_config_can_map_a_model_to_another_vendor(mapping, tmp_path):
    with serve() as server:
        send(*study(tmp_path, f"{ANTHROPIC}{mapping}\n{GATEWAY}", server.url, {GPT: REQUESTS[GPT]}), repeat=False)
    assert [seen.body["model"][:6] for seen in server.seen if seen.route == "anthropic"] == ["claude"] * 4


@pytest.mark.parametrize(
    ("api", "host", "cloud", "own", "foreign"),
    [
        (
            "messages",
            "api.anthropic.com",
            None,
            [CLAUDE, "anthropic/claude-haiku-4-5", "our-alias"],
            [GPT, "o3", BEDROCK, "llama-3.3-70b", "gpt-4o-transcribe", "ft:gpt-4o:acme::a1", "mixtral-8x7b"],
        ),
        ("messages", "proxy.internal", None, [CLAUDE, "our-alias"], [GPT, "openai/gpt-4o", GEMINI]),
        (
            "chat",
            "api.openai.com",
            None,
            [GPT, "o4-mini", "ft:gpt-4o:acme::a1", "chatgpt-4o-latest"],
            [CLAUDE, "deepseek-chat"],
        ),
        ("chat", "proxy.internal", None, list(REQUESTS), []),
        ("chat", "a.openai.azure.com", None, [GPT, "prod"], [CLAUDE, GEMINI]),
        ("gemini", "generativelanguage.googleapis.com", None, [GEMINI, "models/gemma-3-27b-it"], [GPT]),
        ("converse", "127.0.0.1", None, [BEDROCK, "amazon.nova-pro-v1:0", "openai.gpt-oss-120b-1:0"], [CLAUDE, GPT]),
        ("messages", "127.0.0.1", "bedrock", [BEDROCK], [CLAUDE]),
    ],
)
def test_which_models_are_another_vendors(api, host, cloud, own, foreign):
    assert [model for model in own + foreign if is_foreign(model, "chat", api, host, cloud)] == foreign


def test_a_table_inherits_a_key_only_at_the_same_host(tmp_path):
    with serve() as server, serve() as other:
        headers = 'headers = { x-team = "a", x-token = { env = "AWS" } }\n'
        tables = f'for."gpt*" = {{ api = "chat", base_url = "{other.url}/v1" }}\nfor."gem*".api = "gemini"\n'
        send(*study(tmp_path, ANTHROPIC + headers + tables + GATEWAY, server.url), repeat=False)
    assert other.seen and not any("key-of" in str(seen.headers) for seen in other.seen)
    assert other.seen[0].headers["x-team"] == "a"
    assert {seen.headers["x-goog-api-key"] for seen in server.seen if "gemini" in seen.url} == {"key-of-anthropic"}


def test_one_providers_refusal_names_its_address_and_a_resume_finishes(tmp_path, monkeypatch):
    async def answer(request, seen):
        is_wrong = seen.headers.get("authorization") == "Bearer key-of-openai"
        return web.json_response({"error": "no"}, status=401) if is_wrong else await fine(request, seen)

    with serve(answer) as server:
        sample, config = study(tmp_path, ANTHROPIC + TABLES + GATEWAY, server.url)
        with pytest.raises(CapkitError, match=r"/openai/chat/completions.*Check the key"):
            send(sample, config, "run")
        monkeypatch.setenv("OTHER", "the-right-key")
        sample, config = study(tmp_path, ANTHROPIC + TABLES.replace('"OPENAI"', '"OTHER"') + GATEWAY, server.url)
        run = send(sample, config, "run")
        assert not run.stopped and not any(call.error for call in run.calls)
        with pytest.raises(CapkitError, match="route `direct` changed"):
            send(*study(tmp_path, ANTHROPIC + TABLES.replace("/aws", "/elsewhere") + GATEWAY, server.url), "run")


def test_a_model_without_a_price_is_held_back_and_the_rest_are_sent(tmp_path):
    requests = {CLAUDE: REQUESTS[CLAUDE], "ours": REQUESTS[CLAUDE] | {"model": "ours"}}
    with serve() as server:
        run = send(*study(tmp_path, ANTHROPIC + GATEWAY, server.url, requests), "run")
        assert (run.stopped, {seen.body["model"] for seen in server.seen}) == ("unpriced", {CLAUDE})
        priced = "[prices.ours]\ninput = 1\noutput = 1"
        assert not send(*study(tmp_path, ANTHROPIC + GATEWAY + priced, server.url, requests), "run").stopped


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"input": "Hi", "previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": [{"type": "reasoning", "id": "rs_1"}]}, "an item's id"),
        ({"input": [{"type": "reasoning", "id": "rs_1", "encrypted_content": "x"}]}, None),
        ({"input": "Hi", "tools": [{"type": "file_search", "vector_store_ids": ["vs_1"]}]}, "vector_store_ids"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {"file_id": "f"}}]}]}, "file_id"),
        ({"messages": [{"role": "assistant", "content": [{"type": "tool_use", "input": {"file_id": "f"}}]}]}, None),
        (
            {"messages": [{"role": "user", "content": [{"image": {"source": {"s3Location": {"uri": "s"}}}}]}]},
            "s3Location",
        ),
        ({"contents": [], "cachedContent": "cachedContents/1"}, "cachedContent"),
        ({"contents": [{"parts": [{"fileData": {"fileUri": "gs://a/b"}}]}]}, "fileUri"),
        ({"contents": [{"parts": [{"fileData": {"fileUri": "https://example.com/a.png"}}]}]}, None),
    ],
)
def test_state_stored_with_one_account(body, field):
    assert stored_state(body) == field


@pytest.mark.parametrize(("setting", "calls"), [("", 8), ("[replay]\nsame_account = true", 16)])
def test_a_row_that_leans_on_stored_state_is_sent_only_if_the_routes_share_an_account(setting, calls, tmp_path):
    fresh = {"model": GPT, "input": "Hi", "max_output_tokens": 20}
    requests = {"fresh": fresh, "stored": fresh | {"previous_response_id": "resp_1"}}
    routes = (ANTHROPIC + GATEWAY).replace("messages", "responses").replace("chat", "responses")
    with serve() as server:
        run = send(*study(tmp_path, routes + setting, server.url, requests), repeat=False)
    assert (len(server.seen), sum(run.skipped.values())) == (calls, (16 - calls) // 2)


@pytest.mark.parametrize(
    ("toml", "problem"),
    [
        (ANTHROPIC + "max_usd = 5", r"line 5 .*`max_usd`. It belongs under \[replay\]"),
        ("[replay]\ncalls_per_day = 5", r"line 2 .*It belongs under \[traffic\]"),
        ('key_env = "A"', r"line 1 .*It belongs under \[routes.NAME\]"),
        (
            ANTHROPIC + TABLES.replace("key_env", "keyenv"),
            r"line 9 \(routes.direct.for.gpt-\*.keyenv\).*Did you mean `key_env`",
        ),
        ('[routes.a.for."x"]\napi = "chat"', r"line 1 .*give either `base_url`"),
        ('[routes.a.for.claude-*]\napi = "chat"', "patterns need quotes"),
        (
            '[routes.a]\napi = "gemini"\ncloud = "azure"\nbase_url = "{url}"',
            "the `api` at azure is one of messages, chat, responses",
        ),
        ('[routes.a]\napi = "messages"\ncloud = "vertex"', "give `project`"),
        ('[routes.a."claude-*"]\napi = "chat"', r'write \[routes.a.for."PATTERN"\]'),
        ('[routes.a]\napi = "gemini"\nbase_url = "https://api.anthropic.com"', "has no `gemini` API"),
        ('[routes.a]\napi = "converse"', "give `region`"),
        ('[routes.a]\napi = "converse"\nregion = "a.example/"', "only letters"),
    ],
)
def test_a_mistake_in_the_config_is_named(toml, problem, tmp_path):
    with pytest.raises(CapkitError, match=problem):
        study(tmp_path, toml)


def test_plan_counts_rows_by_host_and_sends_nothing(tmp_path, monkeypatch):
    with serve() as server:
        study(tmp_path, ANTHROPIC + TABLES.partition('[routes.direct.for."*.anth')[0] + GATEWAY, server.url)
        told = CliRunner().invoke(main, ["plan", "s.jsonl"])
        monkeypatch.delenv("GOOGLE")
        refused = CliRunner().invoke(main, ["plan", "s.jsonl", "--config", "capkit.toml"])
    host = server.url.removeprefix("http://")
    assert told.exit_code == 0 and "12 of 16 rows would be sent" in told.output and "Expected spend" in told.output
    assert f'4  {host}  (gemini API, [routes.direct.for."gemini-*"])' in told.output
    assert "4  skipped because it has no baseline" in told.output
    assert (refused.exit_code, "`GOOGLE`" in refused.output) == (2, True)
    assert (server.seen, (tmp_path / "runs").exists()) == ([], False)


@pytest.mark.parametrize(("faults", "losing"), [((), set()), (("marker-stripped",), {"support", "claims"})])
def test_a_chat_gateway_in_front_of_four_providers_loses_only_what_needs_markers(faults, losing):
    write_lines("log.jsonl", company_log(48))
    sample_logs("log.jsonl", "s.jsonl", size=48)
    found = capkit.investigate("s.jsonl", Config(sandbox=Sandbox(faults, api="chat", pace=0)))
    assert set(found.calls.query("route == 'direct'")["api"]) == {"messages", "chat", "gemini", "converse"}
    assert {name for one in found.findings if one.severity != "info" for name in one.workloads} == losing


@pytest.mark.parametrize(
    ("model", "fields", "fits"),
    [
        (GEMINI, {}, True),
        (GEMINI, {"generationConfig": {}}, False),
        (GEMINI, {"generationConfig": {}, "generation_config": {"max_output_tokens": 300}}, True),
        (GEMINI, {"generationConfig": {"maxOutputTokens": 9000, "candidateCount": 8}}, False),
        (GEMINI, {"tools": [{"googleSearch": {}}]}, False),
        (GEMINI, {"tools": [{"functionDeclarations": [{"name": "find"}]}]}, True),
        (GEMINI, {"contents": [{"parts": [{"fileData": {"fileUri": "https://example.com/a.pdf"}}]}]}, False),
        (GEMINI, {"contents": {"parts": {"fileData": {"fileUri": "https://example.com/a.pdf"}}}}, False),
        (GEMINI, {"systemInstruction": {"parts": [{"fileData": {"fileUri": "https://example.com/a.pdf"}}]}}, False),
        (GEMINI, {"generationConfig": {"maxOutputTokens": 9000, "candidateCount": "8"}}, False),
        (BEDROCK, {}, True),
        (BEDROCK, {"inferenceConfig": {}}, False),
        (BEDROCK, {"toolConfig": {"tools": [{"systemTool": {"name": "nova_grounding"}}]}}, False),
        (BEDROCK, {"messages": [{"role": "user", "content": [{"document": {"source": {"bytes": "AA=="}}}]}]}, False),
    ],
)
def test_the_cap_reads_gemini_and_converse(model, fields, fits, tmp_path):
    with serve() as server, nullcontext() if fits else pytest.raises(CapkitError, match="worst case is above the cap"):
        send(*study(tmp_path, TABLES + "[replay]\nmax_usd = 0.1", server.url, {model: REQUESTS[model] | fields}))
    assert bool(server.seen) == fits


@pytest.mark.parametrize(
    "own", [{"base_url": "https://a.example", "key_env": "K"}, {"cloud": "vertex", "project": "p", "sign_in": True}]
)
def test_a_route_without_an_api_keeps_its_credentials_to_its_own_host_too(own):
    tables = {"claude-*": {"api": "messages"}, "gpt-*": {"api": "chat", "base_url": "https://b.example/v1"}}
    here, elsewhere = Route(**own, model="claude-haiku-4-5", overrides=tables).tables.values()
    assert (here.key_env or here.sign_in) and elsewhere == Route("chat", "https://b.example/v1")


def test_no_route_at_a_vendors_host_gets_another_vendors_rows():
    anthropic = Route("messages", "https://api.anthropic.com", overrides={"gpt-*": {"prices": {"fee_percent": 5}}})
    config = Config(routes={"gateway": Route("chat", "http://127.0.0.1:1/v1"), "anthropic": anthropic})
    reached = {model: list(routes_of(parse_row(body, "", "1"), config)) for model, body in REQUESTS.items()}
    assert reached == {model: ["gateway"] for model in REQUESTS} | {CLAUDE: ["gateway", "anthropic"]}


@pytest.mark.parametrize("cap_usd", [25, 0.012])
def test_a_run_begun_before_its_rows_were_skipped_opens_and_finishes(cap_usd, tmp_path, monkeypatch):
    requests = {model: REQUESTS[model] for model in (CLAUDE, GPT)}
    with serve() as server:
        with monkeypatch.context() as earlier:
            earlier.setattr("capkit.replay.prepare.is_foreign", lambda *_: False)
            capped = f"[replay]\nconcurrency = 1\nmax_usd = {cap_usd}"
            begun = send(*study(tmp_path, ANTHROPIC + GATEWAY + capped, server.url, requests), "run")
        server.seen.clear()
        run = send(*study(tmp_path, ANTHROPIC + GATEWAY, server.url, requests), "run")
    assert (begun.stopped, bool(server.seen)) == (("cap", True) if cap_usd < 1 else (None, False))
    assert {seen.body["model"] for seen in server.seen} <= {CLAUDE}
    assert (run.stopped, capkit.load_run("run").stopped) == (None, None)


def test_other_prices_on_a_run_without_its_config_keep_its_fees(tmp_path):
    with serve() as server:
        _, config = study(
            tmp_path, ANTHROPIC + GATEWAY + "prices = { fee_percent = 5 }", server.url, {CLAUDE: REQUESTS[CLAUDE]}
        )
        gap_usd = capkit.investigate("s.jsonl", config, "run").gaps["gap_usd"]["gateway"]
    doubled = capkit.investigate(None, Config(), "run").what_if(prices={CLAUDE: {"input": 6.0, "output": 30.0}})
    assert doubled.gaps["gap_usd"]["gateway"] == pytest.approx(2 * gap_usd, rel=0.01) != 0
