"""Four providers in one log, one replay and one decision, with real LiteLLM as the gateway."""

import json
from contextlib import ExitStack

import pytest
from click.testing import CliRunner
from company import BEDROCK, CLAUDE, GEMINI, GPT, WORKLOADS, company_log
from json_lines import write_lines

from capkit.cli import main
from capkit.report import write_report
from capkit.sandbox import serve_provider

APIS = {CLAUDE: "messages", GPT: "chat", GEMINI: "gemini", BEDROCK: "converse"}
ALIASES = {CLAUDE: "claude", GPT: "gpt", GEMINI: "gemini", BEDROCK: "bedrock"}


def test_a_log_of_four_providers_becomes_one_priced_report_and_one_decision(
    litellm, upstream_port, run_notebook, tmp_path
):
    write_lines("log.jsonl", company_log())
    assert CliRunner().invoke(main, ["sample", "log.jsonl", "-o", "s.jsonl", "--size", "48"]).exit_code == 0
    tasks = [
        {
            "prompt": f"Reply with exactly: OK {n}",
            "grader": "contains",
            "expected": f"OK {n}",
            "model": model,
            "workload": workload,
        }
        | ({"system": "Be brief."} if n % 2 else {})
        for model, workload in WORKLOADS.items()
        for n in range(4)
    ]
    write_lines("tasks.jsonl", tasks)
    with ExitStack() as stack:
        behind = stack.enter_context(serve_provider(upstream_port, record=True, pace=0))
        providers = {model: stack.enter_context(serve_provider(record=True, pace=0)) for model in APIS}
        urls = {model: providers[model].url + "/v1" * (api == "chat") for model, api in APIS.items()}
        tables = [
            f'[routes.direct.for."{model}"]\napi = "{api}"\nbase_url = "{urls[model]}"' for model, api in APIS.items()
        ]
        aliases = ", ".join(f'"{model}" = "{alias}"' for model, alias in ALIASES.items())
        gateway = f'[routes.gateway]\napi = "chat"\nbase_url = "{litellm.url}/v1"\nkey_env = "{litellm.key_env}"'
        lines = [*tables, gateway, f"models = {{ {aliases} }}", "[rule]\nmargin_points = 5"]
        (tmp_path / "capkit.toml").write_text("\n".join(lines), encoding="utf-8")
        run_notebook("replay", tmp_path, sample="s.jsonl", run_dir="replay")
        report = write_report("out.ipynb", "replay.html").read_text(encoding="utf-8")
        run_notebook("eval", tmp_path, tasks="tasks.jsonl", replay_run="replay", run_dir="eval", runs=1)

    for model, provider in providers.items():
        reached = {(one.api, one.model or json.loads(one.raw)["model"], one.status) for one in provider.exchanges}
        assert reached == {(APIS[model], model, 200)}
    assert {one.api for one in behind.exchanges} == set(APIS.values())
    replay, decided = (json.loads((tmp_path / run / "summary.json").read_bytes()) for run in ("replay", "eval"))
    direct, gateway = replay["routes"].values()
    assert (replay["skipped"], direct["errors"], gateway["errors"], gateway["priced_share"]) == ({}, 0, 0, 1)
    parts = {one["workload"]: one["monthly_usd"] for one in replay["workloads"] if one["route"] == "direct"}
    assert parts.keys() == set(WORKLOADS.values()) and sum(parts.values()) == pytest.approx(direct["monthly_usd"])
    assert parts["claims"] > parts["support"] > parts["triage"] > 0
    assert gateway["monthly_gap_usd"] == pytest.approx(0, abs=0.02 * direct["monthly_usd"])
    assert not [one for one in replay["findings"] if one["severity"] == "loss" and one["code"].startswith("cache")]
    assert all(provider.url in report for provider in providers.values())
    assert [(one["calls"], one["errors"], one["pass_rate"]) for one in decided["routes"].values()] == [(16, 0, 1)] * 2
