"""A contract blessed on llama.cpp directly, and checked through Portkey."""

from pathlib import Path

from support_workflow import APPROVAL, capkit, post, write

from capkit.config import Config, Replay, Route
from capkit.replay import send
from capkit.sample import parse_row

FACTS = " ".join(f"Fact {n}: the shop sells bread, milk and tea on day {n}." for n in range(18))
FREE = {"input": 0, "output": 0}


def request(hour):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": FACTS},
        {"role": "assistant", "content": "Noted."},
        {"role": "system", "content": f"The time is {hour}:00."},
        {"role": "user", "content": "What does the shop sell?"},
    ]
    return {"model": "smol", "max_tokens": 4, "messages": messages}


def test_portkeys_hoisted_system_message_fails_the_gate_with_the_same_segments(llama, portkey):
    routes = {
        "direct": Route(api="chat", base_url=f"{llama.url}/v1"),
        "portkey": Route(api="chat", base_url=f"{portkey.url}/v1", headers=portkey.headers(llama.url)),
    }
    rows = [parse_row(request(hour), "", f"r{hour}") for hour in range(1, 6)]
    for name, route in routes.items():  # One after the other: the server has one slot.
        settings = Config(routes={name: route}, prices=FREE, replay=Replay(concurrency=1))
        send(rows, settings, name, repeat=False)

    drafted = capkit("draft", "direct").json
    assert drafted["stable_segments"] == ["system_policy", "knowledge_pack"]
    write("contract.json", drafted)
    assert capkit("bless", "contract.json", "direct", "--baseline", "baseline.json", *APPROVAL).exit_code == 0

    def check(candidate):
        return capkit("check", "contract.json", candidate, "--baseline", "baseline.json", "--mode", "enforce")

    failed = check("portkey")
    report = failed.json
    assert (failed.exit_code, report["verdict"], report["changed_segments"]) == (1, "fail", [])
    assert (report["cause"], report["simulated"]) == ("route", False)
    assert "segments did not change" in report["explanation"]
    assert report["cached_input_ratio"] < 0.15 < 0.7 < report["baseline_cached_input_ratio"]

    # The application's own log of the same calls, made directly, still passes.
    url = f"{llama.url}/v1/chat/completions"
    calls = [{"request": request(hour), "response": post(url, request(hour))} for hour in range(6, 11)]
    Path("capkit.toml").write_text("[prices]\ninput = 0\noutput = 0\n", encoding="utf-8")
    assert check(write("calls.jsonl", *calls)).json["verdict"] == "pass"
