"""What a replay finds about a route's caching, and the look-alikes that it must leave alone."""

import json
from collections import defaultdict

import pytest
from json_lines import read_lines
from simulated import gateways
from simulated.answers import chat_usage, messages_usage
from simulated.gateways import chain, faithful, misses, on_calls, reports, strips_markers
from simulated.provider import CLAUDE, NEWER_GPT, OLDER_GPT
from simulated.requests import as_rows, chat_request, conversation, request, rows, unmarked_request
from summaries import codes, findings, gap, investigate, losses, replay, with_responses

NOT_DELIVERED = {("cache_not_delivered", "loss")}
PARTIAL = {("cache_partial", "loss")}


def test_a_stripped_marker_is_a_loss_that_says_how_many_calls_asked():
    sample = rows(12) + rows(8, "other", unmarked_request, prefix=10)
    summary = replay(sample, strips_markers)
    [finding] = findings(summary)
    assert codes(summary, "gateway") == NOT_DELIVERED
    assert finding["workloads"] == ["default"]
    assert 12 <= finding["count"] == finding["of"] <= 17  # the rows that asked, with or without their repeats


@pytest.mark.parametrize(
    "sample",
    [
        rows(5, prefix=1000),
        rows(5, prefix=3000, model="claude-haiku-4-5"),
        rows(5, make=unmarked_request, prefix=9000),
    ],
    ids=["too short", "too short for this model", "never asked"],
)
def test_a_prompt_that_could_not_be_cached_loses_nothing(sample):
    summary = replay(sample, strips_markers)
    assert (codes(summary), gap(summary)) == (set(), 0)


@pytest.mark.parametrize(
    ("sample", "api"),
    [
        (rows(1), "messages"),
        (rows(), "messages"),
        (conversation("a", 4) + conversation("b", 4), "messages"),
        (rows(make=chat_request), "chat"),
        (rows(make=chat_request, model=NEWER_GPT), "chat"),
    ],
    ids=["one cold call", "shared prompt", "conversations", "older GPT", "newer GPT"],
)
def test_a_faithful_route_has_no_finding_and_no_gap(sample, api):
    summary = replay(sample, api=api)
    assert (summary["findings"], gap(summary)) == ([], 0)


def test_where_no_route_caches_none_is_blamed():
    assert codes(replay(rows(), strips_markers, direct=strips_markers)) == {("cache_not_delivered", "review")}


def test_a_prefix_that_the_route_changes_is_written_and_never_read():
    assert codes(replay(rows(), gateways.adds_a_request_id), "gateway") == {("cache_never_read", "loss")}


def tool(name, keys="ab"):
    return {"name": name, "input_schema": {"properties": {key: {} for key in keys}}}


def reordered(number):
    """Eight letters, in another order for each number."""
    return "abcdefgh"[number:] + "abcdefgh"[:number]


@pytest.mark.parametrize(
    ("make", "place"),
    [
        (lambda n: request(n, 3000, start=f"Today is 2027-01-01T10:00:{n:02}Z. "), "root['system'][0]"),
        (lambda n: request(n, 3000, start=f"Session {n}f1c2ab{n}-77d{n}. "), "root['system'][0]"),
        (lambda n: request(n, 3000) | {"tools": [tool(name) for name in reordered(n)]}, "root['tools']"),
        (lambda n: request(n, 3000) | {"tools": [tool("find", reordered(n))]}, "root['tools']"),
    ],
    ids=["timestamp", "id", "order of tools", "order of keys"],
)
def test_a_prefix_that_we_change_is_not_the_routes_fault(make, place):
    summary = replay(rows(8, make=make))
    assert (codes(summary), codes(summary, "gateway")) == ({("cache_prefix_changed", "review")}, set())
    assert findings(summary)[0]["path"].startswith(place)


@pytest.mark.parametrize(
    "change",
    [
        lambda n: {"temperature": n / 10, "metadata": {"user_id": str(n)}},
        lambda n: {"messages": [{"role": "user", "content": f"At 10:{n:02}?"}]},
    ],
    ids=["settings", "the question"],
)
def test_a_change_outside_the_cached_prefix_is_harmless(change):
    assert not codes(replay(as_rows(request(n, 3000) | change(n) for n in range(8))))


def test_markers_lost_on_messages_alone_are_a_partial_loss():
    sample = conversation("a", 5) + conversation("b", 5)
    assert codes(replay(sample, gateways.strips_message_markers)) == PARTIAL


def test_rounding_to_blocks_is_not_partial():
    def rounded(usage):
        read, written = (usage[f"cache_{kind}_input_tokens"] // 1024 * 1024 for kind in ("read", "creation"))
        return messages_usage(gateways.prompt_tokens(usage) - read - written, read, written, usage["output_tokens"])

    assert not codes(replay(rows(prefix=4000), reports(rounded)))


def test_hits_scattered_over_hosts_are_a_loss_that_names_no_host():
    summary = replay(rows(40, prefix=3000), gateways.scatters(4, named=True))
    assert codes(summary) == PARTIAL
    assert "secret" not in json.dumps(summary)


def test_one_cache_of_the_routes_own_is_no_scatter():
    summary = replay(rows(prefix=3000), gateways.own_account)
    assert (codes(summary), gap(summary)) == (set(), 0)


def test_a_write_after_a_failed_first_call_is_cold():
    summary = replay(rows(8), on_calls({0}, gateways.overloaded))
    assert (codes(summary), gap(summary)) == (set(), 0)


@pytest.mark.parametrize(("model", "api"), [(CLAUDE, "messages"), (OLDER_GPT, "chat")])
@pytest.mark.parametrize("calls_before_the_stop", [2, 3, 4, 5])
def test_a_cache_that_expired_before_a_resume_is_no_loss(tmp_path, model, api, calls_before_the_stop):
    sample = rows(6, make=request if api == "messages" else chat_request, prefix=4000, model=model)
    fee_usd = 100  # so far above the tokens' cost that the cap counts calls
    options = {"api": api, "folder": tmp_path, "prices": {"request_usd": fee_usd}}
    cap = {"concurrency": 1, "max_usd": fee_usd * (calls_before_the_stop + 0.5)}
    assert replay(sample, replay=cap, **options)["stopped"] == "cap"
    summary = replay(sample, **options)  # in front of a new provider, whose cache is empty
    assert (summary["stopped"], codes(summary), gap(summary)) == (None, set(), 0)


def test_a_best_effort_cache_may_miss_as_often_as_the_baselines():
    direct, gateway = on_calls({2, 5, 7}, misses), on_calls({3, 4, 8, 9}, misses)
    assert not codes(replay(rows(12, make=chat_request), gateway, direct, api="chat"))


def test_a_best_effort_cache_that_misses_far_more_or_always_is_a_loss():
    sample = rows(24, make=chat_request)
    two_in_three = on_calls({call for call in range(1000) if call % 3}, misses)
    assert codes(replay(sample, two_in_three, api="chat")) == PARTIAL
    assert codes(replay(sample, misses, api="chat")) == NOT_DELIVERED


def test_an_unknown_model_is_seen_to_cache_by_itself():
    sample = rows(10, make=chat_request, model="smol")
    direct = [chat_usage(4010, 3)] + [chat_usage(4010, 3990)] * 9
    only_its_template = [chat_usage(4010, 3)] + [chat_usage(4010, 18)] * 9
    lost = losses(investigate(with_responses(sample, direct=direct, gateway=only_its_template)))
    assert lost in ({"cache_partial"}, {"cache_not_delivered"})
    assert not codes(investigate(with_responses(sample, direct=direct, gateway=direct)))


@pytest.mark.parametrize("order", [("chat", "chat-flex", "other", "other-flex"), ("other", "chat", "other-flex")])
def test_only_the_routes_that_never_cache_are_flagged_whichever_is_the_baseline(order):
    caching = [chat_usage(4010, read) for read in (0, 3456, 3456, 0, 3456, 3584, *[3584] * 6)]
    usages = {name: caching if "chat" in name else [chat_usage(4010, 0)] * 12 for name in order}
    summary = investigate(with_responses(rows(12, make=chat_request, model="deepseek-v4.1-flash"), **usages))
    assert {name: codes(summary, name) for name in order} == {
        name: set() if "chat" in name else NOT_DELIVERED for name in order
    }


def test_a_loss_on_streams_alone_is_not_hidden_by_the_rest():
    sample = as_rows(request(n) | {"stream": n >= 10} for n in range(20))
    summary = replay(sample, gateways.only_if(lambda body: body.get("stream"), strips_markers))
    [finding] = findings(summary)
    assert (codes(summary), finding["stream"]) == (NOT_DELIVERED, True)
    assert 10 <= finding["count"] == finding["of"] <= 15


@pytest.mark.parametrize(
    ("gateway", "expected"), [(gateways.drops_the_hour, {("cache_ttl_downgraded", "loss")}), (faithful, set())]
)
def test_usage_shows_whether_the_longer_lifetime_is_honoured(gateway, expected):
    assert codes(replay(rows(ttl="1h"), gateway)) == expected


def test_a_recording_whose_usage_hides_the_lifetime_leaves_it_unverified():
    direct = [messages_usage(written=30_000, long=30_000)] + [messages_usage(read=30_000, long=0)] * 9
    sample = with_responses(rows(10, ttl="1h"), direct=direct, gateway=gateways.without("cache_creation", direct))
    assert codes(investigate(sample, traffic={"calls_per_day": 288})) == {("cache_ttl_unverified", "review")}


def test_a_short_lived_tail_behind_a_long_lived_head_is_no_downgrade():
    assert not codes(replay(conversation("a", 4, ttls=("1h", None))))


def test_zeros_that_charges_contradict_are_unreported_not_lost():
    summary = replay(rows(), chain(reports(gateways.with_zero_counters), gateways.charges()))
    assert (codes(summary), gap(summary)) == ({("cache_unreported", "review")}, None)


@pytest.mark.parametrize("factor", [1, 0.5], ids=["list prices", "a flat discount"])
def test_zeros_that_charges_confirm_are_a_loss(factor):
    assert losses(replay(rows(), chain(gateways.charges(factor), strips_markers))) == {"cache_not_delivered"}


@pytest.mark.parametrize("first", ["direct", "gateway"])
def test_routes_that_share_a_cache_get_no_credit_for_each_others_writes(first):
    # This model binds a signature to the prompt before it, so only the opening turn can bear a route's tag.
    sample = conversation("a", 4, signed=True, model="claude-fable-5-1")
    filler = rows(first == "gateway", "other", prefix=10, model="claude-fable-5-1")  # routes take turns to go first
    summary = replay(filler + sample)
    assert not losses(summary)
    assert gap(summary) in (0, None)


def test_the_real_hoisted_system_message_is_a_loss_and_nothing_else_on_a_real_model_is(shared_data):
    lost = set()
    for name in ("live-llama", "live-llama-late-system"):
        cases = defaultdict(lambda: {"live.direct.chat": None})  # the baseline goes first
        for call in read_lines(shared_data / "gateways" / f"{name}.jsonl"):
            cases[call["case"], call["stream"]][call["route"]] = call
        sample = []
        for by_route in cases.values():
            bodies = {route: call["client_request"]["body"] for route, call in by_route.items()}
            answers = {route: call["gateway_response"]["raw"] for route, call in by_route.items()}
            sample.append({"request": bodies["live.direct.chat"], "requests": bodies, "responses": answers})
        lost |= {(name, f["route"], f["code"]) for f in findings(investigate(sample)) if f["severity"] == "loss"}
    assert lost == {("live-llama-late-system", "live.portkey.chat>messages", "cache_partial")}


@pytest.mark.slow
def test_no_real_marked_prompt_raises_an_alarm(shared_data):
    sample = []
    for line in (shared_data / "recorded" / "exchanges.jsonl").read_bytes().splitlines():
        if b"cache_control" in line or b"cachePoint" in line:
            call = json.loads(line)
            if call["api"] != "other" and (answer := call.get("response") or call.get("response_sse")):
                sample.append({"api": call["api"], "request": call["request"], "responses": {"a": answer, "b": answer}})
    assert len(sample) >= 20
    for row in sample:  # each alone, since they were recorded at unrelated times
        alarms = {code for code, _ in codes(investigate([row])) if code.startswith("cache")}
        assert alarms <= {"cache_ttl_unverified"}
