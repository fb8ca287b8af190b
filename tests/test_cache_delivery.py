import json
from collections import Counter, defaultdict

import pytest
from cache_runs import (
    START_S,
    chat_usage,
    codes,
    conversation,
    faithful,
    marked,
    request,
    rows,
    run_of,
    settings,
    stripped,
    studied,
    text,
    usage,
)
from capkit.cache.tables import break_table
from json_lines import read_lines
from msgspec.structs import replace

from capkit.apis.prompt import prompt_blocks
from capkit.cache import breaks
from capkit.cost.study import study
from capkit.runs import recorded_run
from capkit.sample import Row, parse_row

WRITE, READ = usage(written=30_000), usage(read=30_000)


def outcomes(found, route="gateway"):
    return Counter(call.outcome for call in found.calls[route])


def automatic(count=12, model="gpt-4o"):
    def body(number):
        return {"model": model, "messages": [{"role": "user", "content": f"{text(4000)} Q{number}?"}]}

    return [Row(str(number), "chat", body(number)) for number in range(count)]


def test_a_stripped_marker_is_a_loss_that_says_how_many_calls_asked():
    sample = rows(6) + [replace(row, request=row.request | {"system": "Plain."}) for row in rows(4, "other")]
    [finding] = studied(sample, faithful(6) + stripped(4, 0), stripped(6) + stripped(4, 0)).findings
    assert (finding.code, finding.severity, finding.count, finding.of) == ("cache_not_delivered", "loss", 6, 6)
    assert finding.workloads == ("default",)


@pytest.mark.parametrize(
    ("sample", "answers", "outcome"),
    [
        (rows(5, prefix=1000), stripped(5, 1000), "too short to cache"),
        (rows(5, prefix=3000, model="claude-haiku-4-5"), stripped(5, 3000), "too short to cache"),
        (
            [replace(row, request=row.request | {"system": text(9000)}) for row in rows(5)],
            stripped(5, 9000),
            "never asked",
        ),
        (rows(1), [WRITE], "cold: first use"),
    ],
)
def test_look_alikes_of_a_stripped_marker(sample, answers, outcome):
    found = studied(sample, answers, answers)
    assert (codes(found), outcomes(found)) == (set(), {outcome: len(sample)})


def test_where_no_route_caches_none_is_blamed():
    assert codes(studied(rows(), stripped(), stripped())) == {("cache_not_delivered", "review")}


def test_written_every_time_is_the_routes_fault_only_if_our_prefix_held_still():
    assert codes(studied(rows(), faithful(), [WRITE] * 20)) == {("cache_never_read", "loss")}
    stamped = [Row(str(n), "messages", request(n, start=f"It is 10:{n:02}. ")) for n in range(20)]
    found = studied(stamped, [WRITE] * 20, [WRITE] * 20)
    assert (codes(found, "gateway"), codes(found)) == (set(), {("cache_prefix_changed", "review")})
    assert found.findings[0].path == "root['system'][0]"
    assert break_table(found.calls).iloc[0].tolist()[2:] == [
        "our prompt changed",
        "system",
        "root['system'][0]",
        "a timestamp",
        19,
    ]


def test_a_partly_delivered_cache_names_the_breakpoint_that_survived():
    direct = [usage(0, 0, 12_000)] + [usage(0, 10_000 + 2000 * turn, 2000) for turn in (1, 2, 3)]
    routed = [usage(2000, 0, 10_000)] + [usage(2000 + 2000 * turn, 10_000) for turn in (1, 2, 3)]
    [finding] = studied(conversation("a", 4), direct, routed).findings
    assert (finding.code, finding.severity) == ("cache_partial", "loss")
    assert "survives is the one at root['system'][0]" in finding.message


def test_rounding_to_blocks_is_not_partial():
    rounded = [usage(10 + 4000 % 1024, 0, 3072)] + [usage(10 + 4000 % 1024, 3072)] * 19
    assert not codes(studied(rows(prefix=4000), faithful(prefix=4000), rounded))


def test_hits_scattered_over_hosts():
    routed = [(WRITE if n < 3 else READ, {"body": {"provider": f"secret-host-{n % 3}"}}) for n in range(20)]
    [finding] = studied(rows(), faithful(), routed).findings
    assert (finding.code, finding.severity, finding.count) == ("cache_partial", "loss", 2)
    assert "3 upstream hosts" in finding.message and "secret" not in finding.message


@pytest.mark.parametrize(
    "why",
    [{"started_s": START_S + 0.05}, {"started_s": START_S + 9000}, {"sitting": 1}],
    ids=["concurrent cold start", "expired", "resumed"],
)
def test_a_cache_that_had_no_chance_to_be_warm_is_no_loss(why):
    found = studied(rows(2), faithful(2), [WRITE, (WRITE, why)])
    assert not codes(found)
    assert found.routes["gateway"]["monthly_gap_usd"] == 0


def test_a_write_after_a_failed_first_call_is_cold():
    assert not codes(studied(rows(3), faithful(3), [None, WRITE, READ]))


def test_a_best_effort_cache_may_miss_as_often_as_the_baselines():
    def answers(*misses):
        return [chat_usage(4010, 0 if n in (0, *misses) else 3968) for n in range(12)]

    assert not codes(studied(automatic(), answers(2, 5, 7), answers(3, 4, 8, 9)))
    assert codes(studied(automatic(), answers(), answers(*range(1, 9)))) == {("cache_partial", "loss")}
    assert codes(studied(automatic(), answers(), answers(*range(12)))) == {("cache_not_delivered", "loss")}


def test_an_unknown_model_is_seen_to_cache_by_itself():
    direct = [chat_usage(4010, 3)] + [chat_usage(4010, 3990)] * 3
    found = studied(automatic(4, "smol"), direct, [chat_usage(4010, 3)] + [chat_usage(4010, 18)] * 3)
    assert codes(found) == {("cache_partial", "loss")}


def test_of_four_routes_on_one_host_only_the_two_that_never_cache_are_flagged():
    sample = automatic(6, "deepseek-v4.1-flash")
    caching = [chat_usage(4010, cached) for cached in (0, 3456, 3456, 0, 3456, 3584)]
    never = [chat_usage(4010, 0)] * 6
    for order in (
        ("chat", "chat-flex", "responses", "responses-flex"),
        ("responses", "chat", "responses-flex", "chat-flex"),
    ):
        routes = {name: caching if "chat" in name else never for name in order}
        found = study(run_of(sample, settings(), **routes), settings())
        assert {(f.route, f.code, f.severity) for f in found.findings} == {
            (name, "cache_not_delivered", "loss") for name in ("responses", "responses-flex")
        }


def test_a_loss_on_streams_alone_is_not_hidden_by_the_rest():
    direct = [(counts, {"stream": n >= 10}) for n, counts in enumerate(faithful())]
    [finding] = studied(rows(), direct, direct[:10] + [(stripped()[0], {"stream": True})] * 10).findings
    assert (finding.code, finding.stream, finding.count, finding.of) == ("cache_not_delivered", True, 10, 10)


@pytest.mark.parametrize(
    ("routed", "expected"),
    [
        (faithful(long=0), {("cache_ttl_downgraded", "loss")}),
        (faithful(), {("cache_ttl_unverified", "review")}),
        (faithful(long=1), set()),
    ],
)
def test_the_longer_lifetime_is_honoured_downgraded_or_unverified(routed, expected):
    assert codes(studied(rows(ttl="1h"), faithful(long=1), routed)) == expected


def test_a_short_lived_tail_behind_a_long_lived_head_is_no_downgrade():
    sample = [
        replace(row, request=row.request | {"system": [marked(text(10_000), "1h")]}) for row in conversation("a", 3)
    ]
    answers = [usage(0, 0, 12_000, long=10_000), usage(0, 12_000, 2000, long=0), usage(0, 14_000, 2000, long=0)]
    assert not codes(studied(sample, answers, answers))


def test_zeros_that_charges_or_latency_contradict_are_unreported_not_lost():
    def routed(warm_usd=None, warm_s=2.0):
        charged = [{"cost": usd} if warm_usd else {} for usd in [0.1133] + [warm_usd] * 19]
        return [(counts | charged[n], {"ttft_s": warm_s if n else 0.9}) for n, counts in enumerate(stripped())]

    direct = [(counts, {"ttft_s": 0.2 if n else 0.9}) for n, counts in enumerate(faithful())]
    for hidden in (routed(warm_usd=0.0098), routed(warm_s=0.21)):
        found = studied(rows(), direct, hidden)
        assert codes(found) == {("cache_unreported", "review")}
        assert "suggests that caching works" in found.findings[0].message
        assert found.routes["gateway"]["monthly_gap_usd"] is None
    assert codes(studied(rows(), direct, routed())) == {("cache_not_delivered", "loss")}


TOOLS = [{"name": name, "input_schema": {"properties": {"a": {}, "b": {}}}} for name in ("find", "send")]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (
            {"system": "Today is 2027-01-01T10:00:07Z."},
            {"system": "Today is 2027-01-01T10:00:09Z."},
            ("system", breaks.TIMESTAMP),
        ),
        ({"system": "Session 9f1c2ab0-77de. Go."}, {"system": "Session 03b7e6d1-a2c4. Go."}, ("system", breaks.ID)),
        ({"system": "You sell shoes."}, {"system": "You sell cars."}, ("system", breaks.OTHER)),
        ({"tools": TOOLS}, {"tools": TOOLS[::-1]}, ("tools", breaks.TOOL_ORDER)),
        (
            {"tools": TOOLS[:1]},
            {"tools": [TOOLS[0] | {"input_schema": {"properties": {"b": {}, "a": {}}}}]},
            ("tools", breaks.KEY_ORDER),
        ),
        ({"tools": TOOLS}, {"tools": TOOLS[:1]}, ("tools", breaks.OTHER)),
        ({}, {"tool_choice": {"type": "any"}}, ("messages", breaks.SETTING)),
        ({}, {"temperature": 1, "metadata": {"user_id": "7"}}, None),
        ({}, {"messages": [{"role": "user", "content": "At 10:31?"}]}, None),
    ],
)
def test_the_place_and_kind_of_a_change(before, after, expected):
    finder = breaks.BreakFinder()
    for body in (request(prefix=5) | before, request(prefix=5) | after):
        change = finder.add("workload", None, body, prompt_blocks("messages", body))
    assert (change and (change.segment, change.kind)) == expected


def test_the_real_hoisted_system_message_is_a_loss_and_nothing_else_on_a_real_model_is(shared_data):
    losses = set()
    for name in ("live-llama", "live-llama-late-system"):
        cases = defaultdict(dict)
        for call in read_lines(shared_data / "gateways" / f"{name}.jsonl"):
            cases[f"{call['case']} {call['stream']}"][call["route"]] = call
        sample = []
        for case, by_route in cases.items():
            by_route = {"live.direct.chat": None} | by_route
            bodies = {route: call["client_request"]["body"] for route, call in by_route.items()}
            answers = {route: call["gateway_response"]["raw"] for route, call in by_route.items()}
            sample.append(
                parse_row({"request": bodies["live.direct.chat"], "requests": bodies, "responses": answers}, "", case)
            )
        losses |= {(name, f.route, f.code) for f in study(recorded_run(sample)).findings if f.severity == "loss"}
    assert losses == {("live-llama-late-system", "live.portkey.chat>messages", "cache_partial")}


def test_no_recorded_marked_prompt_raises_an_alarm(shared_data):
    short = 0
    for line in (shared_data / "recorded" / "exchanges.jsonl").read_bytes().splitlines():
        if b"cache_control" in line or b"cachePoint" in line:
            call = json.loads(line)
            if call["api"] != "other" and (answer := call.get("response") or call.get("response_sse")):
                fields = {"api": call["api"], "request": call["request"], "responses": {"a": answer, "b": answer}}
                found = study(recorded_run([parse_row(fields, "", call["id"])], settings()))
                assert not [f for f in found.findings if f.code.startswith("cache") and "unverified" not in f.code], (
                    call["id"]
                )
                short += any(seen.outcome == "too short to cache" for seen in found.calls["b"])
    assert short >= 20
