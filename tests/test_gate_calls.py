"""The gate from recorded calls to verdict: planted changes, harmless ones, logs and run folders."""

import json
import random
from pathlib import Path

import pandas as pd
import pytest
from json_lines import read_lines
from support_workflow import APPROVAL, CONTRACT, DOCUMENTS, POLICY, capkit, codes, post, request, write

from capkit.apis.translate import translate
from capkit.config import Config
from capkit.config.sections import Sandbox
from capkit.replay import send
from capkit.sample import parse_row
from capkit.sandbox import serve_gateway, serve_provider

CALLS = 10


@pytest.fixture
def provider():
    """A provider whose cache `cool()` empties, by moving its clock."""
    now = [0.0]
    with serve_provider(pace=0, clock=lambda: now[0]) as served:
        served.cool = lambda: now.__setitem__(0, now[0] + 86_400)
        yield served


def record(provider, requests, url=None, notes=lambda number: {}):
    provider.cool()
    url = f"{url or provider.url}/v1/chat/completions"
    rows = [{"step": "draft", "request": body, "response": post(url, body)} for body in requests]
    return write("calls.jsonl", *(row | notes(number) for number, row in enumerate(rows)))


def check(candidate="calls.jsonl", *more):
    return capkit("check", "contract.json", candidate, "--baseline", "baseline.json", "--mode", "enforce", *more)


def bless(candidate="calls.jsonl", *more):
    result = capkit("bless", "contract.json", candidate, "--baseline", "baseline.json", *APPROVAL, *more)
    assert result.exit_code == 0, result.stderr


@pytest.fixture
def blessed(provider):
    write("contract.json", CONTRACT)
    bless(record(provider, map(request, range(CALLS))))
    return provider


def stamped(number):
    return request(number, policy=f"{number:02}:15 is the time. {POLICY}")


def test_the_common_recipes_example_report_comes_out_of_recorded_calls(blessed):
    result = check(record(blessed, map(stamped, range(CALLS))), "--run-id", "ci_9482")
    expected = {
        "contract_id": "support_summary_cache_2026_09",
        "candidate_run_id": "ci_9482",
        "verdict": "fail",
        "pricing_version": "a42d372ccf0b5dd13ecf71203521f9d2",
        "resolved_model": "deepseek-v4-pro",
        "cached_input_ratio": pytest.approx(0.42, abs=0.005),
        "minimum_cached_input_ratio": 0.70,
        "changed_segments": ["system_policy"],
        "retry_count": 0,
        "fallback_used": False,
        "next_action": "Review the change to the prompt before you release it.",
    }
    assert {name: result.json[name] for name in expected} == expected
    assert (result.exit_code, result.json["cause"]) == (1, "segment_changed")
    evidence = "".join(path.read_text(encoding="utf-8") for path in [Path("baseline.json"), *Path().glob("runs/*/*")])
    assert not [text for text in ("refunds", "parcels", "ledger", "Ticket") if text in evidence + result.output]


def without_prefix(number):
    body = request(number)
    return body | {"messages": body["messages"][-1:]} if number % 3 == 2 else body


def rebuilt(number):
    body = request(number)
    policy, pack, question = body["messages"]
    return body | {"messages": [pack, policy, question]} if number == 4 else body


PROMPT_CHANGES = {
    "timestamp": (stamped, None, ["system_policy"]),
    "document order": (lambda n: request(n, documents=DOCUMENTS[::-1]), None, ["knowledge_pack"]),
    "fallback omits the prefix": (without_prefix, {"fallback": True}, ["system_policy", "knowledge_pack"]),
    "middleware": (lambda n: request(n, documents=[f"trace={n}", *DOCUMENTS]), None, ["knowledge_pack"]),
    "retry rebuilds the messages": (rebuilt, {"retries": 1}, ["system_policy", "knowledge_pack"]),
    "compression": (lambda n: request(n, policy=POLICY.replace(" need a", "")), None, ["system_policy"]),
}


@pytest.mark.parametrize(("make", "note", "changed"), PROMPT_CHANGES.values(), ids=PROMPT_CHANGES)
def test_a_change_in_the_application_is_blamed_on_the_prompt(blessed, make, note, changed):
    notes = lambda number: note if note and make(number) != request(number) else {}  # noqa: E731
    result = check(record(blessed, map(make, range(CALLS)), notes=notes))
    assert (result.exit_code, result.json["cause"], result.json["changed_segments"]) == (1, "segment_changed", changed)
    assert result.json["fallback_used"] == (note == {"fallback": True})
    assert result.json["retry_count"] == (note == {"retries": 1})


def behind_the_log(provider, arrives_as):
    """The application logs its usual requests, and the provider gets others."""
    return record(provider, map(arrives_as, range(CALLS)), notes=lambda number: {"request": request(number)})


ROUTE_CHANGES = {
    "model variant": (lambda n: request(n, model="deepseek-v4-flash"), "review", "resolved_model_changed"),
    "middleware": (stamped, "fail", None),
}


@pytest.mark.parametrize(("arrives_as", "verdict", "code"), ROUTE_CHANGES.values(), ids=ROUTE_CHANGES)
def test_a_change_behind_the_application_is_blamed_on_the_route(blessed, arrives_as, verdict, code):
    report = check(behind_the_log(blessed, arrives_as)).json
    assert (report["verdict"], report["cause"], report["changed_segments"]) == (verdict, "route", [])
    assert codes(report) == {code or "cached_input_ratio_below_contract"}
    assert "segments did not change" in report["explanation"]


def test_a_gateways_fallback_that_omits_the_prefix_is_blamed_on_the_route(blessed):
    def notes(number):
        return {"request": request(number), "fallback_used": without_prefix(number) != request(number)}

    report = check(record(blessed, map(without_prefix, range(CALLS)), notes=notes)).json
    assert (report["cause"], report["changed_segments"], "fallback_used" in codes(report)) == ("route", [], True)


@pytest.mark.parametrize("kept", [slice(2, 3), slice(0, 3, 2), slice(1, 3)])
def test_a_prefix_that_the_gateway_silently_drops_once_fails_despite_a_high_ratio(blessed, kept):
    def arrives_as(number):
        return request(number) | ({"messages": request(number)["messages"][kept]} if number == 5 else {})

    report = check(behind_the_log(blessed, arrives_as)).json
    assert (report["verdict"], codes(report), report["cause"]) == ("fail", {"prefix_dropped"}, "route")


@pytest.mark.parametrize("question", ["Dense 1,2,3. " * 900, [{"type": "file", "file": {"file_id": "f"}}]])
def test_smaller_questions_are_no_dropped_prefix(question):
    def log(content, tokens):
        usage = {"prompt_tokens": 3000 + tokens, "completion_tokens": 9, "prompt_cache_hit_tokens": 2944}
        body = request(0) | {"messages": [*request(0)["messages"][:2], {"role": "user", "content": content}]}
        return write("calls.jsonl", *[{"request": body, "response": {"model": body["model"], "usage": usage}}] * 3)

    write("contract.json", CONTRACT)
    bless(log(question, 9000))
    assert check(log("Why?", 2)).json["verdict"] == "pass"


def test_a_fall_between_two_short_warm_runs_points_at_the_route():
    def log(cached):
        usage = {"prompt_tokens": 3000, "completion_tokens": 9, "prompt_tokens_details": {"cached_tokens": cached}}
        return write("calls.jsonl", *({"request": request(number), "usage": usage} for number in range(2)))

    write("contract.json", CONTRACT)
    bless(log(2700))
    assert check().json["verdict"] == "pass"  # although no answer names its model
    assert check(log(1800)).json["cause"] == "route"


@pytest.mark.parametrize(
    ("asked", "answered", "family"),
    [("@cf/meta/llama-3.3-70b", None, "Llama"), ("big", "acme-large", "Acme"), ("x", "ernie-4.5-turbo", "ERNIE")],
)
def test_a_model_that_the_contract_names_is_no_change(provider, asked, answered, family):
    write("contract.json", CONTRACT | {"requested_model": asked, "resolved_model_family": family})
    bodies = [request(number, model=answered or asked) for number in range(5)]
    bless(record(provider, bodies, notes=lambda number: {"request": request(number, model=asked)}))
    assert check().json["issues"] == []


def test_an_unchanged_workflow_passes_its_drafted_contract_fifty_times(provider):
    rng = random.Random(7)
    assert capkit("draft", record(provider, map(request, range(6))), "-o", "contract.json").exit_code == 0
    bless()
    verdicts = []
    for _ in range(50):
        provider.cool()
        rows, url = [], f"{provider.url}/v1/chat/completions"
        if rng.random() < 0.3:
            post(url, request(0))  # An earlier job warmed the cache.
        evicted = rng.randrange(1, 18)
        for at in range(6):
            if at == evicted:
                provider.cool()
            rows.append({"request": (body := request(rng.randrange(10**6))), "response": post(url, body)})
        rng.shuffle(rows)
        verdicts.append(check(write("calls.jsonl", *rows)).json["verdict"])
    assert verdicts == ["pass"] * 50
    assert check(behind_the_log(provider, stamped)).exit_code == 1


def marked(number, marker=True):
    body = translate(request(number, model="claude-sonnet-4-6"), "chat", "messages", 300)[0]
    if marker:
        body["system"][-1]["cache_control"] = {"type": "ephemeral"}
    return body


CLAUDE = CONTRACT | {"requested_model": None, "resolved_model_family": "Anthropic"}


def test_markers_dropped_by_the_application_are_not_blamed_on_the_route(provider):
    def log(url, marker):
        provider.cool()
        bodies = [marked(number, marker) for number in range(6)]
        return write("calls.jsonl", *({"request": b, "response": post(f"{url}/v1/messages", b)} for b in bodies))

    write("contract.json", CLAUDE)
    bless(log(provider.url, True))
    assert check(log(provider.url, False)).json["cause"] == "requests"
    with serve_gateway(provider.url, ["marker-stripped"]) as gateway:
        assert check(log(gateway.url, True)).json["cause"] == "route"


def test_a_change_outside_the_declared_segments_is_not_blamed_on_the_route(provider):
    write("contract.json", CONTRACT | {"stable_segments": ["tool_schema"]})
    bless(record(provider, map(request, range(CALLS))))
    report = check(record(provider, map(stamped, range(CALLS)))).json
    assert (report["verdict"], report["cause"], report["changed_segments"]) == ("fail", "requests", [])


@pytest.mark.parametrize(("faults", "verdict"), [((), "pass"), (("marker-stripped",), "fail")])
def test_a_run_folder_is_blessed_on_its_first_route_and_checked_on_its_second(faults, verdict):
    rows = [parse_row({"request": marked(n), "workload": "support_summary"}, "", f"r{n}") for n in range(6)]
    rows.append(parse_row({"request": marked(0) | {"system": "Other."}, "workload": "other"}, "", "other"))
    send(rows, Config(sandbox=Sandbox(faults=faults, api="chat", pace=0)), "run")
    write("contract.json", CLAUDE | {"calls_per_day": 4000})
    bless("run")
    report = check("run").json
    assert (report["verdict"], report["route"], report["changed_segments"]) == (verdict, "gateway", [])
    assert report["simulated"] and report["baseline_cached_input_ratio"] < 5 / 6  # no repeats, no other workload
    assert report["monthly_usd"] > 500 if faults else abs(report["monthly_usd"]) < 5
    assert check("run", "--route", "direct").json["verdict"] == "pass"
    assert "Did you mean `gateway`" in check("run", "--route", "gatway").stderr
    assert check("run", "--out", "run").exit_code == 2


def test_a_baseline_that_began_warm_neither_prices_nor_accuses_a_cold_run(provider):
    def turns():
        body = marked(0) | {"cache_control": {"type": "ephemeral"}}
        for _ in range(4):
            yield {"request": body, "response": post(f"{provider.url}/v1/messages", body)}
            more = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": POLICY}]
            body = body | {"messages": body["messages"] + more}

    write("contract.json", CLAUDE | {"minimum_cached_input_ratio": 0.9, "calls_per_day": 4000})
    write("cold.jsonl", *turns())
    bless(write("warm.jsonl", *turns()))
    report = check("cold.jsonl").json
    assert (report["verdict"], report["cause"]) == ("fail", "threshold")
    assert abs(report["monthly_usd"]) < 20  # of a bill of about USD 400


def test_tokens_that_the_request_does_not_hold_still_point_at_the_route():
    def log(cached):
        usage = {"prompt_tokens": 10_000, "completion_tokens": 9, "prompt_tokens_details": {"cached_tokens": cached}}
        stored_file = {"role": "user", "content": [{"type": "file", "file": {"file_id": "f"}}]}
        requests = [
            {"model": "gpt-4.1", "messages": [stored_file, {"role": "user", "content": n * 99}]} for n in "abcde"
        ]
        return write("calls.jsonl", *({"request": body, "response": {"usage": usage}} for body in requests))

    limits = {"minimum_cached_input_ratio": 0.7, "calls_per_day": 4000}
    write("contract.json", {"contract_id": "c", "stable_segments": ["knowledge_pack"]} | limits)
    bless(log(9000))
    report = check(log(4200)).json
    assert report["cause"] == "route"
    assert report["monthly_usd"] == pytest.approx(4800 * 1.5e-6 * 4000 * 30, rel=0.01)


def edited(change):
    rows = read_lines("calls.jsonl")
    return write("edited.jsonl", *(change(rows) or rows))


def test_calls_without_usage_are_never_a_pass(blessed):
    def hide(count, name):
        return edited(lambda rows: [row["response"]["usage"].pop(name) for row in rows[-count:]] and None)

    report = check(hide(CALLS, "prompt_tokens_details")).json
    assert (report["verdict"], codes(report), report["cached_input_ratio"]) == ("fail", {"usage_unreported"}, None)
    assert check(hide(1, "prompt_tokens")).json["verdict"] == "review"
    assert check(hide(5, "prompt_tokens")).json["verdict"] == "fail"
    cold_call = edited(lambda rows: rows[0]["response"]["usage"].update(prompt_tokens_details=None))
    assert check(cold_call).json["verdict"] == "pass"


def test_failed_calls_are_retries_or_failures_and_never_savings(blessed):
    def failure(number):
        return {"step": "draft", "request": request(number), "status": 529}

    report = check(edited(lambda rows: [failure(0), failure(0), *rows, failure(99)])).json
    assert (report["retry_count"], codes(report)) == (2, {"retry_count_above_contract", "calls_failed"})
    assert report["cached_input_ratio"] == report["baseline_cached_input_ratio"]
    assert codes(check(write("none.jsonl", failure(0))).json) == {"empty_run"}
    assert codes(check(write("none.jsonl")).json) == {"empty_run"}


def test_a_log_without_prompts_blames_nobody(blessed):
    report = check(
        edited(lambda rows: [{"response": row["response"], "model": "deepseek-v4-pro"} for row in rows])
    ).json
    assert (report["verdict"], codes(report), report["cause"]) == ("fail", {"prompts_unrecorded"}, None)


def test_the_vendors_name_before_a_model_is_no_change(blessed):
    assert check(edited(lambda rows: rows[0]["response"].update(model="deepseek/DeepSeek-V4-Pro"))).json["issues"] == []


@pytest.mark.parametrize("secret", ["sk-ant-api03-Zx8Kq2Lm9Pw4Rt7Yv1Bn5Cd3Fg6Hj0", "zx8k", "zx8k/qwen3"])
def test_a_secret_echoed_as_the_model_is_not_repeated(blessed, secret):
    result = check(edited(lambda rows: rows[0]["response"].update(model=secret)))
    assert "resolved_model_changed" in codes(result.json)
    assert "Zx8K".lower() not in result.output.lower()


def test_a_draft_gives_each_step_its_own_segments(provider):
    def notes(number):
        return {"step": "plan" if number < 4 else "write"}

    def run(writer):
        bodies = [request(n) if n < 4 else request(n, policy=writer) for n in range(8)]
        return record(provider, bodies, notes=notes)

    drafted = capkit("draft", run(f"Write. {POLICY}"), "--workflow", "support").json
    assert drafted["stable_segments"] == ["tool_schema", "plan.system_policy", "write.system_policy"]
    assert "cold" in drafted["threshold_reason"]
    write("contract.json", drafted)
    bless()
    assert check().json["verdict"] == "pass"
    assert check(run(f"Write! {POLICY}")).json["changed_segments"] == ["write.system_policy"]
    assert capkit("draft", "calls.jsonl", "-o", "contract.json").exit_code == 2


def test_a_draft_needs_something_cached(provider):
    result = capkit("draft", record(provider, [request(0)]))
    assert (result.exit_code, "no ratio to guard" in result.stderr) == (2, True)


def test_capkits_own_prices_are_pinned_and_a_change_in_them_is_seen(provider):
    write("contract.json", capkit("draft", record(provider, map(request, range(4)))).json)
    bless()
    report = check().json
    assert (report["verdict"], report["pricing_source"], report["copied_from_contract"]) == ("pass", "genai-prices", [])
    assert report["pricing_checked_at"]
    Path("capkit.toml").write_text("[prices]\ninput = 9.0\noutput = 9.0\n", encoding="utf-8")
    assert codes(check().json) == {"pricing_version_changed"}


def test_real_captures_of_a_hoisted_system_message_point_at_the_route(shared_data):
    captures = read_lines(shared_data / "gateways" / "live-llama-late-system.jsonl")

    def log(gateway):
        mine = [row for row in captures if gateway in row["route"]]
        rows = [{"request": row["client_request"]["body"], "response": row["gateway_response"]["raw"]} for row in mine]
        return write("calls.jsonl", *rows)

    stable = {"stable_segments": ["knowledge_pack"], "minimum_cached_input_ratio": 0.6}
    write("contract.json", {"contract_id": "shop"} | stable)
    bless(log("direct"))
    assert check(log("litellm")).exit_code == 0
    result = check(log("portkey"))
    assert (result.exit_code, result.json["cause"], result.json["changed_segments"]) == (1, "route", [])
    assert result.json["cached_input_ratio"] == pytest.approx(57 / (4 * 881), abs=1e-4)


def test_a_log_saved_as_csv_is_a_candidate_like_its_json(provider):
    write("contract.json", CONTRACT)
    lines = read_lines(record(provider, [request(number) for number in range(CALLS)]))
    bless()
    pd.DataFrame(lines).map(lambda cell: cell if isinstance(cell, str) else json.dumps(cell)).to_csv(
        "calls.csv", index=False
    )
    assert check("calls.csv").exit_code == 0
