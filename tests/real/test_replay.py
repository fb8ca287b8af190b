"""The replay notebook, unchanged, through real gateways to a real model."""

import json
from pathlib import Path

from capkit import load_run

FACTS = " ".join(f"Fact {n}: the shop sells bread, milk and tea on day {n}." for n in range(45))


def replay(run_notebook, folder, rows, routes):
    Path("s.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    # The server has one slot, so calls go one at a time.
    settings = "\n[replay]\nconcurrency = 1\n[prices]\ninput = 0\noutput = 0\n"
    Path("capkit.toml").write_text(routes + settings, encoding="utf-8")
    run_notebook("replay", folder, sample="s.jsonl", run_dir="run")
    summary = json.loads(Path("run/summary.json").read_bytes())
    assert not summary["simulated"]
    assert [route["errors"] for route in summary["routes"].values()] == [0, 0]
    return summary, load_run("run")


def warm_shares(run, route):
    """The cached share of each first call after the one that filled the cache."""
    usages = [call.usage for call in run.calls if call.route == route and not call.repeat][1:]
    print(route, [f"{usage.cache_read_tokens}/{usage.input_tokens}" for usage in usages])
    return [usage.cached_share for usage in usages]


def losses(summary):
    return {finding["code"] for finding in summary["findings"] if finding["severity"] == "loss"}


def test_litellm_keeps_llama_cpps_cache_streamed_and_not(llama, litellm, run_notebook, tmp_path):
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    rows = [
        {
            "model": llama.model,
            "max_tokens": 8,
            "messages": [
                {"role": "system", "content": FACTS},
                {"role": "user", "content": f"What is sold on day {n}?"},
            ],
            **(streaming if n % 2 else {}),
        }
        for n in range(6)
    ]
    routes = f"""
        [routes.direct]
        api = "chat"
        base_url = "{llama.url}/v1"
        [routes.gateway]
        api = "chat"
        base_url = "{litellm.url}/v1"
        key_env = "{litellm.key_env}"
    """
    summary, run = replay(run_notebook, tmp_path, rows, routes)
    assert {call.stream for call in run.calls} == {True, False}
    for route in run.routes:
        assert min(warm_shares(run, route)) > 0.9
        assert summary["routes"][route]["cached_share"] > 0.75
    assert not losses(summary)


def test_portkey_hoists_a_changing_system_message_and_the_cache_collapses(llama, portkey, run_notebook, tmp_path):
    rows = [
        {
            "model": llama.model,
            "max_tokens": 8,
            "messages": [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": FACTS},
                {"role": "assistant", "content": "Noted."},
                {"role": "system", "content": f"The time is {hour}:00."},
                {"role": "user", "content": "What does the shop sell?"},
            ],
        }
        for hour in range(1, 6)
    ]
    headers = ", ".join(f'{name} = "{value}"' for name, value in portkey.headers(llama.url).items())
    routes = f"""
        [routes.direct]
        api = "chat"
        base_url = "{llama.url}/v1"
        [routes.gateway]
        api = "chat"
        base_url = "{portkey.url}/v1"
        headers = {{ {headers} }}
    """
    summary, run = replay(run_notebook, tmp_path, rows, routes)
    assert min(warm_shares(run, "direct")) > 0.95
    assert max(warm_shares(run, "gateway")) < 0.06
    assert "cache_partial" in losses(summary)
