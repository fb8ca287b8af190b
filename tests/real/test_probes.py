"""The probes must find for themselves what LiteLLM and Portkey are known to lose, and nothing else."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from company import BEDROCK, CLAUDE, GEMINI, GPT, WORKLOADS, company_log
from json_lines import write_lines

from capkit import run_probes
from capkit.cli import main
from capkit.config import Config, Replay, Route
from capkit.config.sections import Probe, Traffic
from capkit.notebook import example

ENDINGS = {"pause", "context_exceeded"}
LITELLM_CHAT = ENDINGS | {"strict_tools", "tool_schema", "beta_headers"}
LITELLM_RESPONSES = LITELLM_CHAT | {"cache_tool_result", "documents"}  # each only inside a tool result
LITELLM_TO_OPENAI = {"documents", "stop_sequences", "reasoning_effort", "refusal", "citations"}
PORTKEY_MESSAGES = {"cache_top_level", "reasoning_effort", "structured_output", "request_fields"}
PORTKEY_LAX = PORTKEY_MESSAGES | {"cache_ttl_1h", "cache_tool_result", "cache_messages", "later_system", "user_id"}
PORTKEY_LAX |= {"strict_tools", "tool_schema", "parallel_limit", "documents", "readable_answers"}
PORTKEY_CHAT = PORTKEY_LAX | ENDINGS | {"reasoning_signature", "refusal", "citations"}
TENSORZERO = {f"cache_{name}" for name in ("system", "tools", "messages", "tool_result", "top_level", "breakpoint")}
TENSORZERO |= ENDINGS | {"cache_conversation", "later_system", "reasoning_budget", "user_id", "beta_headers"}
TENSORZERO |= {"refusal", "citations", "parallel_tools", "request_fields"}


def wire_test(route, port, sample=None, **more):
    return run_probes(Config(routes={"gateway": route}, probe=Probe(upstream_port=port), **more), sample)


def losses(probed, route="gateway"):
    return {cell.capability for cell in probed.cells if cell.route == route and cell.severity == "loss"}


def levels(probed, capability, route="gateway"):
    return {cell.level for cell in probed.cells if (cell.route, cell.capability) == (route, capability)}


def base_url(server, api):
    return server.url if api == "messages" else f"{server.url}/v1"


@pytest.mark.parametrize(
    ("api", "lost", "order"),
    [
        ("chat", LITELLM_CHAT, "round_tripped"),
        ("responses", LITELLM_RESPONSES, "round_tripped"),
        ("messages", {"request_fields"}, "honoured"),
    ],
)
def test_litellm_on_the_wire(api, lost, order, litellm, upstream_port):
    route = Route(api=api, base_url=base_url(litellm, api), key_env=litellm.key_env, model="claude")
    probed = wire_test(route, upstream_port)
    assert losses(probed) == lost
    assert levels(probed, "reasoning_order") == {order}
    for capability in ("cache_ttl_1h", "later_system", "reasoning_signature", "readable_answers"):
        assert levels(probed, capability) == {"honoured"}


def test_litellm_from_messages_to_openai(litellm, upstream_port):
    route = Route(api="messages", base_url=litellm.url, key_env=litellm.key_env, model="gpt")
    probed = run_probes(
        Config(routes={"gateway": route}, probe=Probe(upstream_port=upstream_port, models=("gpt-5.4",)))
    )
    assert losses(probed) == LITELLM_TO_OPENAI
    assert any("`service_tier` that its API does not define" in finding.message for finding in probed.findings)
    assert (
        not probed.diffs.query("side == 'request' and verdict == 'lost' and capability == 'request_fields'")
        .query("severity != 'info'")
        .size
    )


@pytest.mark.parametrize(
    ("model", "alias", "api", "lost", "kept"),
    [
        (GEMINI, "gemini", "gemini", {"tool_schema", "documents", "request_fields"}, {"reasoning_effort", "refusal"}),
        (BEDROCK, "bedrock", "converse", {"tool_schema", "beta_headers", "context_exceeded"}, {"cache_ttl_1h"}),
        (BEDROCK, "invoke", "chat", ENDINGS | {"tool_schema", "strict_tools"}, {"cache_ttl_1h"}),
    ],
)
def test_litellm_from_chat_to_the_clouds(model, alias, api, lost, kept, litellm, upstream_port):
    route = Route(api="chat", base_url=f"{litellm.url}/v1", key_env=litellm.key_env, models={model: alias})
    probed = wire_test(route, upstream_port)
    assert losses(probed) == lost
    assert {cell.api for cell in probed.cells if cell.route == "direct"} == {api}
    for capability in ("reasoning_signature", "reasoning_budget", "tool_choice", "images", "usage_totals", *kept):
        assert levels(probed, capability) == {"honoured"}


def test_a_sample_of_four_providers_is_followed_through_litellm(litellm, upstream_port):
    write_lines("log.jsonl", company_log())
    assert CliRunner().invoke(main, ["sample", "log.jsonl", "-o", "s.jsonl", "--size", "24"]).exit_code == 0
    direct = {
        CLAUDE: {"api": "messages", "base_url": "http://127.0.0.1:9"},
        GPT: {"api": "chat", "base_url": "http://127.0.0.1:9/v1"},
        GEMINI: {"api": "gemini", "base_url": "http://127.0.0.1:9"},
        BEDROCK: {"api": "converse", "base_url": "http://127.0.0.1:9"},
    }
    aliases = {CLAUDE: "claude", GPT: "gpt", GEMINI: "gemini", BEDROCK: "bedrock"}
    gateway = Route(api="chat", base_url=f"{litellm.url}/v1", key_env=litellm.key_env, models=aliases)
    probe = Probe(upstream_port=upstream_port, capabilities=("images",))
    probed = run_probes(Config(routes={"direct": Route(overrides=direct), "gateway": gateway}, probe=probe), "s.jsonl")
    arrivals = probed.sample.arrivals
    assert arrivals["row"].nunique() == len(probed.run.stages["sample"].rows)
    assert set(arrivals["workload"]) == set(WORKLOADS.values())
    assert not [finding.message for finding in probed.findings if finding.severity == "loss"]


def test_tensorzero_on_the_wire(tensorzero, upstream_port):
    probed = wire_test(Route(api="chat", base_url=tensorzero.url, model=tensorzero.model), upstream_port)
    assert losses(probed) == TENSORZERO
    for capability in ("reasoning_signature", "tool_choice", "images", "strict_tools", "structured_output"):
        assert levels(probed, capability) == {"honoured"}


@pytest.mark.parametrize(
    ("api", "lax", "lost"),
    [("chat", False, PORTKEY_CHAT), ("chat", True, PORTKEY_LAX), ("messages", False, PORTKEY_MESSAGES)],
)
def test_portkey_on_the_wire(api, lax, lost, portkey, upstream_port):
    headers = portkey.headers(f"http://127.0.0.1:{upstream_port}", lax=lax) | {"authorization": "Bearer dummy"}
    probed = wire_test(Route(api=api, base_url=base_url(portkey, api), headers=headers), upstream_port)
    assert losses(probed) == lost
    assert levels(probed, "reasoning_signature") == {"accepted" if "reasoning_signature" in lost else "honoured"}


def test_the_recipe_in_the_manual_runs_through_the_notebook(litellm, portkey, upstream_port, run_notebook, tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "probes.md").read_text(encoding="utf-8")
    recipe = re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1].replace("9100", str(upstream_port))
    recipe = recipe.replace("http://127.0.0.1:4000", litellm.url).replace("LITELLM_MASTER_KEY", litellm.key_env)
    (tmp_path / "capkit.toml").write_text(recipe.replace("http://127.0.0.1:8787", portkey.url), encoding="utf-8")
    page = json.dumps(run_notebook("probe", tmp_path, run_dir=tmp_path / "run"))
    matrix = json.loads((tmp_path / "run" / "summary.json").read_text(encoding="utf-8"))["matrix"]
    lifetime = {(cell["route"], cell["level"]) for cell in matrix if cell["capability"] == "cache_ttl_1h"}
    assert lifetime == {("direct", "honoured"), ("litellm", "honoured"), ("portkey", "accepted")}
    assert not [cell for cell in matrix if cell["capability"] == "reported_cost" and cell["severity"]]
    assert ("litellm", "honoured") in {(c["route"], c["level"]) for c in matrix if c["capability"] == "reported_cost"}
    assert "Simulated provider" in page
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert litellm.key.encode() not in stored


def test_the_lifetime_that_portkey_strips_is_priced_although_its_usage_hides_it(portkey, upstream_port):
    headers = portkey.headers(f"http://127.0.0.1:{upstream_port}") | {"authorization": "Bearer dummy"}
    route = Route(api="chat", base_url=f"{portkey.url}/v1", headers=headers)
    probed = wire_test(route, upstream_port, example("s.jsonl"), traffic=Traffic(calls_per_day=2000))
    priced = [finding for finding in probed.findings if finding.code == "cache_ttl_downgraded" and finding.monthly_usd]
    assert [(finding.workloads, finding.monthly_usd > 0) for finding in priced] == [(("drafting",), True)]


def test_the_example_sample_loses_nothing_through_litellm_messages(litellm, upstream_port):
    route = Route(api="messages", base_url=litellm.url, key_env=litellm.key_env)
    config = Config(routes={"gateway": route}, probe=Probe(upstream_port=upstream_port, capabilities=("images",)))
    probed = run_probes(config, example("s.jsonl"))
    assert len(probed.sample.arrivals.query("capability == 'cache_system'")) > 50
    assert not [finding for finding in probed.findings if finding.severity == "loss"]


def test_live_probes_on_a_real_model(llama, litellm, portkey):
    routes = {
        "direct": Route(api="chat", base_url=f"{llama.url}/v1", model=llama.model),
        "litellm": Route(api="chat", base_url=f"{litellm.url}/v1", key_env=litellm.key_env, model="smol-messages"),
        "portkey": Route(
            api="chat",
            base_url=f"{portkey.url}/v1",
            headers=portkey.headers(llama.url) | {"authorization": "Bearer dummy"},
        ),
    }
    config = Config(
        routes=routes,
        probe=Probe(capabilities=("later_system", "truncation", "no_added_prompt", "stream_usage")),
        prices={"input": 0, "output": 0},
        traffic=Traffic(min_cache_tokens=300),
        replay=Replay(concurrency=1),
    )
    probed = run_probes(config)
    assert not probed.simulated
    assert (losses(probed, "litellm"), losses(probed, "portkey")) == (set(), {"later_system"})
    assert levels(probed, "later_system", "litellm") <= {"honoured", "equivalent"}
