"""Priced advice, against an independent provider that bills the same day once each fix is really made."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner
from json_lines import write_lines
from simulated import gateways
from simulated.days import every, log_of, true_monthly_usd
from simulated.provider import CLAUDE, NEWER_GPT, OLDER_GPT, PRICES
from simulated.requests import request
from simulated.wastes import GEMINI, App, day_of, in_chat, in_converse, in_gemini, prose, usage_alone
from summaries import audit, codes, read_summary

import capkit
from capkit.cli.audit import audit as audit_command

CHAT = App(turns=6, visits=12, question_tokens=400)
AGENT = replace(CHAT, marks=("system", "last"))
TENANTS = App(tenants=4, visits=80, hours=0.4)
WASTEFUL = {
    "unmarked": (App(marks=()), [["add_marker"]]),
    "question": (App(marks=("last",)), [["move_marker"]]),
    "notes": (App(notes="a block"), [["move_marker"]]),
    "one-block": (App(notes="the same block"), [["move_marker"]]),
    "spare": (App(marks=("system", "last"), question_tokens=2000), [["move_marker"]]),
    "reminder": (replace(AGENT, reminder=True, turns=10, visits=6), [["move_marker"]]),
    "history": (CHAT, [["mark_history"]]),
    "timestamp": (replace(AGENT, varying=("timestamp",)), [["move_timestamp"]]),
    "id": (App(varying=("id",)), [["move_id"]]),
    "name": (App(varying=("name",)), [["move_id"]]),
    "tools": (App(varying=("tools",)), [["fix_tool_order"]]),
    "keys": (App(varying=("keys",)), [["fix_key_order"]]),
    "sparse": (App(hours=23), [["lengthen_lifetime"]]),
    "dense": (replace(AGENT, ttl="1h"), [["shorten_lifetime"]]),
    "unshared": (App(shared_tokens=0, notes="a block"), [["stop_caching"]]),
    "few": (App(varying=("timestamp",), visits=10, hours=0.2), [["move_timestamp"]]),
    "tenants-timestamp": (replace(TENANTS, varying=("timestamp",)), [["move_timestamp"]]),
    "timestamp-history": (replace(CHAT, varying=("timestamp",)), [["move_timestamp"], ["mark_history"]]),
    "timestamp-unmarked": (App(varying=("timestamp",), marks=()), [["move_timestamp", "add_marker"]]),
    "unmarked-sparse": (App(marks=(), hours=23), [["add_marker", "lengthen_lifetime"]]),
    "three": (replace(AGENT, varying=("tools", "timestamp", "id")), [["fix_tool_order", "move_timestamp", "move_id"]]),
    "gpt-timestamp": (App(model=OLDER_GPT, varying=("timestamp",)), [["move_timestamp"]]),
    "gpt-tools": (replace(AGENT, model=OLDER_GPT, varying=("tools",)), [["fix_tool_order"]]),
    "new-gpt-id": (replace(AGENT, model=NEWER_GPT, varying=("id",)), [["move_id"]]),
}
HEALTHY = {
    "questions": App(),
    "agent": AGENT,
    "tenants": TENANTS,
    "rare-tenants": App(tenants=20, turns=4, visits=30, hours=23),
    "documents": App(marks=("instructions",), notes="a block"),
    "hourly": App(ttl="1h", hours=23),
    "rare": App(marks=(), visits=8, hours=23),
    "short": App(marks=(), shared_tokens=300, varying=("timestamp",)),
    "gpt": App(model=OLDER_GPT, notes="the same block"),
    "gpt-agent": replace(AGENT, model=OLDER_GPT),
    "new-gpt-agent": replace(AGENT, model=NEWER_GPT),
}
APPS = {name: app for name, (app, _) in WASTEFUL.items()} | HEALTHY


@pytest.fixture(scope="module")
def log():
    return log_of(day_of(APPS))


@pytest.fixture(scope="module")
def summary(log):
    return audit(log)


def steps(summary, workload):
    return [fix["steps"] for fix in summary["fixes"] if fix["workload"] == workload]


def assert_savings_are_real(summary, workload, app=None):
    app = app or APPS[workload]
    before_usd = true_monthly_usd(app.day(workload))
    for fix in (fix for fix in summary["fixes"] if fix["workload"] == workload):
        for code in fix["steps"]:
            app = app.fixed(code)
        after_usd = true_monthly_usd(app.day(workload))
        assert fix["monthly_usd"] == pytest.approx(before_usd - after_usd, rel=0.1)
        before_usd = after_usd


@pytest.mark.parametrize("workload", WASTEFUL)
def test_each_waste_gets_its_fix_at_what_that_really_saves(summary, workload):
    assert steps(summary, workload) == WASTEFUL[workload][1]
    assert_savings_are_real(summary, workload)


def test_healthy_workloads_get_no_advice(summary):
    assert not {fix["workload"] for fix in summary["fixes"]} & HEALTHY.keys()


def test_fixes_come_largest_first_and_name_their_place_but_no_text(summary):
    savings = [fix["monthly_usd"] for fix in summary["fixes"]]
    assert savings == sorted(savings, reverse=True)
    messages = {fix["workload"]: fix["message"] for fix in summary["fixes"]}
    assert "root['system'][0]" in messages["id"]
    assert "block 1 of the system prompt" in messages["notes"]
    assert prose(2000, "id")[:20] not in json.dumps(summary)


@pytest.mark.parametrize(("spelt", "marker"), [(in_converse, "cachePoint"), (in_chat, "cache_control")])
def test_other_spellings_get_the_same_advice(log, spelt, marker):
    names = ("unmarked", "history", "tools", "id", "questions")
    summary = audit([spelt(line) for line in log if line["workload"] in (*names, "ping")])
    assert marker in next(fix["message"] for fix in summary["fixes"] if fix["workload"] == "unmarked")
    for name in names:
        assert steps(summary, name) == WASTEFUL.get(name, (None, []))[1]
        assert_savings_are_real(summary, name)


def test_gemini_is_told_what_changes_and_never_to_add_a_marker(log):
    lines = [in_gemini(line) for line in log if line["workload"] in ("gpt-timestamp", "gpt-tools", "gpt-agent", "ping")]
    # The provider that billed these has OpenAI's minimum, and restarts the lifetime on each read.
    summary = audit(lines, prices={GEMINI: PRICES[OLDER_GPT]}, traffic={"refresh": True, "min_cache_tokens": 1024})
    assert [(fix["workload"], fix["fix"]) for fix in summary["fixes"]] == [
        ("gpt-tools", "fix_tool_order"),
        ("gpt-timestamp", "move_timestamp"),
    ]
    assert_savings_are_real(summary, "gpt-tools")


@pytest.mark.parametrize(("owner", "expected"), [(lambda n: n // 3, [["move_id"]]), (lambda n: n % 3, [])])
def test_a_sessions_id_is_moved_and_a_tenants_is_not(owner, expected):
    bodies = (request(number, 2000, start=f"Account a{owner(number):06}f. ") for number in range(90))
    assert steps(audit(log_of(every(20, bodies))), "app") == expected


def test_a_workload_is_not_blamed_for_pauses_in_which_another_keeps_its_prefix_alive():
    day = day_of({"app": App(visits=200, hours=2)})
    for line in day[1:-1:12]:
        line["workload"] = "now and then"
    assert not audit(log_of(day))["fixes"]


@pytest.mark.parametrize("gateway", [gateways.strips_markers, gateways.adds_a_request_id])
def test_a_routes_fault_is_a_finding_and_no_reason_to_change_a_healthy_workload(gateway):
    summary = audit(log_of(day_of({"app": App()}), gateway))
    assert ([severity for _, severity in codes(summary)], summary["fixes"]) == (["loss"], [])


@pytest.fixture(scope="module")
def from_usage(log):
    return audit(usage_alone(log))


@pytest.mark.parametrize(
    ("workload", "code"),
    [
        ("sparse", "lengthen_lifetime"),
        ("dense", "shorten_lifetime"),
        ("history", "mark_history"),
        ("spare", "move_marker"),
        ("unshared", "stop_caching"),
        ("timestamp", "stop_rebuilds"),
    ],
)
def test_usage_alone_prices_the_fixes_that_it_can_show(from_usage, workload, code):
    assert steps(from_usage, workload) == [[code]]
    assert_savings_are_real(from_usage, workload)


def test_usage_alone_advises_no_healthy_workload_and_clears_no_uncached_one(from_usage):
    assert not {fix["workload"] for fix in from_usage["fixes"]} & HEALTHY.keys()
    reviewed = {name for one in from_usage["findings"] if one["severity"] == "review" for name in one["workloads"]}
    assert {"unmarked", "id", "timestamp", "gpt-timestamp", "gpt-tools"} <= reviewed
    assert reviewed & HEALTHY.keys() == {"rare"}  # never cached, and only its prompts show that to be right


@pytest.mark.parametrize(("visits", "expected"), [(4, set()), (5, {("cache_not_asked", "review")})])
def test_a_few_uncached_calls_without_prompts_are_no_finding(visits, expected):
    summary = audit(usage_alone(log_of(App(marks=(), visits=visits).day())))
    assert codes(summary) - {("prompts_unrecorded", "info")} == expected


def test_usage_alone_keeps_to_its_bill_and_does_not_guess_what_was_asked(from_usage, summary):
    for name, route in from_usage["routes"].items():
        assert route["monthly_usd"] == pytest.approx(summary["routes"][name]["monthly_usd"])
        assert route["monthly_usd_as_asked"] is None
        assert route["asked"] > 0


def turn(time_s, read, stored, conversation="a"):
    usage = {"input_tokens": 3, "cache_read_input_tokens": read, "cache_creation_input_tokens": stored - read}
    return {
        "timestamp": 1_800_000_000 + time_s,
        "conversation": conversation,
        "model": CLAUDE,
        "usage": usage | {"output_tokens": 9},
    }


def test_first_uses_expiries_and_rebuilds_are_told_apart_among_agents_that_share_a_conversation():
    main = [turn(0, 0, 20_000), turn(30, 20_000, 21_000), turn(400, 0, 22_000), turn(430, 22_000, 23_000)]
    helper = [turn(60, 0, 5000), turn(200, 5000, 6000), turn(390, 6000, 7000)]
    rebuilt, compacted = turn(460, 0, 24_000), turn(490, 0, 4000)
    later = [turn(500 + number, 4000 + 500 * number, 4500 + 500 * number) for number in range(20)]
    misses = {miss["cause"]: miss for miss in audit([*main, *helper, rebuilt, compacted, *later])["misses"]}
    assert {cause: miss["tokens"] for cause, miss in misses.items()} == {
        "first use": 24_000 + 7000 + 14_000,
        "expired": 21_000,
        "rebuilt": 23_000,
    }
    assert misses["rebuilt"]["usd_per_1000_calls"] == pytest.approx(23_000 * (3.75 - 0.3) / 1000 / 29, rel=1e-3)


@pytest.mark.parametrize("logged", [list, usage_alone])
def test_a_short_log_costs_what_it_was_billed(logged):
    day = App(visits=6, hours=0.05).day()
    [route] = audit(logged(log_of(day)))["routes"].values()
    assert route["usd_per_1000_calls"] == pytest.approx(1000 * true_monthly_usd(day) / 30 / 6, rel=1e-4)


def test_without_conversation_ids_no_lifetime_is_shortened(log):
    dense = [line for line in log if line["workload"] in ("dense", "ping")]
    assert not audit(usage_alone(dense, "conversation"))["fixes"]


def test_the_command_the_function_and_the_frame_agree(log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [line for line in log if line["workload"] in ("id", "history", "ping")]
    path = write_lines(tmp_path / "log.jsonl", lines)
    printed, as_json = (CliRunner().invoke(audit_command, [str(path), *more]) for more in ([], ["--json"]))
    assert (printed.exit_code, list(tmp_path.iterdir())) == (0, [path])
    found = capkit.audit(path, run_dir=tmp_path / "run")
    assert json.loads(as_json.stdout) == read_summary(tmp_path / "run")
    assert printed.stdout.startswith(f"2 fixes would save USD {found.fixes.monthly_usd.sum():.2f} a month")
    calls = capkit.read_log(path)
    assert calls.equals(found.calls)
    assert (len(calls), 30 * calls.cost_usd.sum()) == (len(lines), pytest.approx(true_monthly_usd(lines)))


def test_read_log_leaves_what_was_not_logged_unknown_and_tells_of_a_torn_line(tmp_path):
    lines = [turn(0, 0, 2000), {"timestamp": 1_800_000_009, "request": App().day()[0]["request"]}]
    path = write_lines(tmp_path / "log.jsonl", lines)
    path.write_text(path.read_text(encoding="utf-8") + '{"timest', encoding="utf-8")
    with pytest.warns(UserWarning, match="1 record, the first at .*line 3: not valid JSON"):
        calls = capkit.read_log([path])
    assert calls[["input_tokens", "output_tokens", "cost_usd"]].isna().to_numpy().tolist() == [[False] * 3, [True] * 3]


@pytest.mark.parametrize("options", [[], ["--json"]])
@pytest.mark.parametrize(
    ("odd", "is_named"),
    [
        ('{"model": "m", "usage": {"input_tokens": 9},}', True),
        ('{"type": "turn.completed", "usage": {"input_tokens": 9, "cached_input_tokens": 0}}', True),
        ('{"event": "started"}', False),
        ("[INFO] starting", False),
    ],
)
def test_the_command_names_a_skipped_line_that_may_be_a_billed_call(tmp_path, options, odd, is_named):
    path = write_lines(tmp_path / "log.jsonl", [turn(0, 0, 2000)])
    path.write_text(f"{path.read_text(encoding='utf-8')}{odd}\n", encoding="utf-8")
    result = CliRunner().invoke(audit_command, [str(path), *options])
    assert (result.exit_code, "The figures lack 1 record" in result.output) == (0, is_named)
