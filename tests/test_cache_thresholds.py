"""Each named threshold of the cache and cost engine, on both of its sides."""

from contextlib import nullcontext
from itertools import cycle

import pytest
from json_lines import write_lines
from msgspec.structs import replace
from simulated.answers import answer, messages_usage
from simulated.days import START_S, call, every, log_of
from simulated.gateways import charges, in_chat, misses, on_calls, reports, strips_markers, without
from simulated.provider import CLAUDE, OLDER_GPT
from simulated.requests import chat_request, marked, question, request, rows, text, turns
from simulated.wastes import usage_alone
from summaries import audit, codes, draw_sample, gap_range, investigate, replay, with_responses

from capkit import CapkitError, changes, trace
from capkit.apis.models import model_facts
from capkit.apis.prompt import Request
from capkit.cache import arrivals, follow_ups
from capkit.cache.expected import expected_writes
from capkit.cache.tokens import count_tokens
from capkit.changes import ChangeFinder
from capkit.config import Config
from capkit.cost import logged
from capkit.cost.audit import audit_logs
from capkit.logs.tracing import trace_logs

NOT_DELIVERED = {("cache_not_delivered", "loss")}


def small(count, prefix=2000, **shape):
    return [request(number, prefix, **shape) for number in range(count)]


def in_twos(count):
    """Each prefix is sent twice."""
    return [request(number, 2000, start=f"You sell {'a' * (number // 2 + 1)}. ") for number in range(count)]


def with_usages(bodies, usages, pause_s=30):
    url = "https://api.example.com/v1/" + ("messages" if bodies[0]["model"] == CLAUDE else "chat/completions")
    lines = zip(every(pause_s, bodies), usages, strict=True)
    return [line | {"url": url, "response": answer(line["request"]["model"], usage)} for line, usage in lines]


def only_route(summary):
    [route] = summary["routes"].values()
    return route


def traced(log, folder):
    return trace_logs(write_lines(folder / "log.jsonl", log)).trace


@pytest.mark.parametrize(("prefix", "expected"), [(1177, set()), (1178, NOT_DELIVERED)])
def test_an_uncached_prefix_must_be_surely_above_the_minimum(prefix, expected):
    assert codes(audit(log_of(every(30, small(9, prefix)), strips_markers))) == expected


@pytest.mark.parametrize(("lost", "expected"), [(127, set()), (129, {("cache_partial", "loss")})])
def test_a_read_may_fall_short_by_the_usual_step(lost, expected):
    usages = [messages_usage(10, 0, 2002)] + [messages_usage(10, 2002 - lost * odd, lost * odd) for odd in (0, 1) * 20]
    assert codes(audit(with_usages(small(41, 2002), usages))) == expected


@pytest.mark.parametrize(("step", "is_rounding"), [(1024, True), (2048, False)])
def test_a_host_may_cache_whole_blocks_up_to_a_size(step, is_rounding):
    def usages(cached):
        return [messages_usage(7810 - cached, 0, cached)] + [messages_usage(7810 - cached, cached)] * 9

    sample = with_responses(rows(10, prefix=7800), direct=usages(7800), gateway=usages(7800 // step * step))
    assert (not codes(investigate(sample))) == is_rounding


@pytest.mark.parametrize(("counted", "is_believed"), [(2100, True), (1900, False)])
def test_a_count_under_half_of_the_estimate_is_a_loss_and_no_size(counted, is_believed):
    usages = [messages_usage(4010 - counted, 0, counted)] + [messages_usage(4010 - counted, counted)] * 9
    assert (not codes(audit(with_usages(small(10, 4000), usages)))) == is_believed


@pytest.mark.parametrize(
    ("make", "in_100", "is_usual"),
    [(request, 5, True), (request, 10, False), (chat_request, 25, True), (chat_request, 34, False)],
)
def test_a_log_may_miss_as_often_as_its_providers_cache_does(make, in_100, is_usual):
    missing = {call for call in range(1000) if (call + 1) * in_100 // 100 > call * in_100 // 100}
    log = log_of(every(5, (make(number, 1500) for number in range(1000))), on_calls(missing, misses))
    assert {code for code, _ in codes(audit(log))} == (set() if is_usual else {"cache_partial"})


@pytest.mark.parametrize(("pause_s", "expected"), [(9.9, set()), (10, {"cache_partial"})])
def test_without_its_timing_a_logged_write_may_take_some_seconds(pause_s, expected):
    bodies = in_twos(20) + small(20)
    times_s = [100 * (number // 2) + pause_s * (number % 2) for number in range(20)] + list(range(1000, 1600, 30))
    log = log_of([call(*each) for each in zip(times_s, bodies, strict=True)], on_calls(range(20), misses))
    assert {code for code, _ in codes(audit(log))} == expected


@pytest.mark.parametrize(("count", "expected"), [(4, set()), (5, {("cache_never_read", "review")})])
def test_a_few_unread_writes_may_be_the_logs_end(count, expected):
    assert codes(audit(log_of(every(900, small(count))))) == expected


@pytest.mark.parametrize(("factor", "expected"), [(1.009, set()), (1.012, {("price_differs", "review")})])
def test_a_charge_may_be_off_by_a_share(factor, expected):
    assert codes(audit(log_of(every(30, small(3, 30_000)), charges(factor)))) == expected


@pytest.mark.parametrize(
    ("gateway", "calls", "expected"),
    [
        (charges(cache_read=3), 3, ("cost_mispriced", "review")),
        (charges(cache_read=3), 4, ("cost_mispriced", "loss")),
        (charges(1.5), 2, ("cost_mispriced", "review")),
    ],
)
def test_it_takes_three_charges_to_show_a_wrong_rate_or_a_fee(gateway, calls, expected):
    assert codes(audit(log_of(every(30, small(calls, 30_000)), gateway))) == {expected}


@pytest.mark.parametrize(("extra_usd", "is_rounding"), [(0.00006, True), (0.00008, False)])
def test_a_small_charge_may_be_off_by_its_rounding(extra_usd, is_rounding):
    charged = reports(lambda usage: usage | {"cost": (20 * 3 + 50 * 15) / 1e6 + extra_usd})
    assert (not codes(audit(log_of(every(30, small(3, 10)), charged)))) == is_rounding


@pytest.mark.parametrize(("cold_s", "code"), [(1.49, "cache_not_delivered"), (1.51, "cache_unreported")])
def test_zeros_are_doubted_if_cold_calls_are_much_slower(cold_s, code):
    log = log_of(every(30, in_twos(20)), strips_markers)
    log = [line | {"ttft_s": 1 if number % 2 else cold_s} for number, line in enumerate(log)]
    assert {code for code, _ in codes(audit(log))} == {code}


@pytest.mark.parametrize(("retries", "is_changing"), [(2, True), (3, False)])
def test_ids_that_come_back_are_tenants(retries, is_changing):
    ids = [*range(100 - retries), *range(retries)]
    bodies = (request(number, 2000, start=f"Account a{its_id:06}f. ") for number, its_id in enumerate(ids))
    assert (("cache_prefix_changed", "review") in codes(audit(log_of(every(30, bodies))))) == is_changing


@pytest.mark.parametrize(("asked", "expected"), [(30_000, {("cache_not_asked", "info")}), (36_000, set())])
def test_a_saving_must_be_material(asked, expected):
    # The marker saves 2,000 tokens at 2.7, less one write, of a call that costs 3 a token.
    head = {"model": CLAUDE, "max_tokens": 99, "system": text(2000)}
    bodies = (head | {"messages": [{"role": "user", "content": text(asked, f"{n}? ")}]} for n in range(40))
    assert codes(audit(log_of(every(60, bodies)))) == expected


@pytest.mark.parametrize(("untimed", "is_timed"), [(1, True), (2, False)])
def test_most_calls_must_have_a_time(tmp_path, untimed, is_timed):
    log = log_of(every(30, small(20, 10)))
    assert traced(without("timestamp", log[:untimed]) + log[untimed:], tmp_path).is_timed == is_timed


@pytest.mark.parametrize(("span_s", "has_volume"), [(599, False), (600, True)])
def test_a_burst_shows_no_rate(span_s, has_volume):
    summary = audit(log_of(every(span_s, small(2))), traffic={"hours_per_day": 8})
    assert (only_route(summary)["monthly_usd"] is not None) == has_volume


def test_only_the_last_four_markers_count(tmp_path):
    body = request(0, 100) | {"system": [marked(text(100, name)) for name in "abcde"]}
    found = traced(log_of([call(0, body)]), tmp_path)
    assert found.size_bytes[found.calls["markers"][0]].tolist() == [800, 1200, 1600, 2000]


@pytest.mark.parametrize(("shared", "cut"), [(1023, 512), (1024, 1024)])
def test_an_automatic_cache_is_traced_in_steps_inside_a_block(tmp_path, shared, cut):
    contents = ("x" * shared + letter * 600 for letter in "ab")
    bodies = (chat_request() | {"messages": [{"role": "user", "content": content}]} for content in contents)
    found = traced(log_of(every(1, bodies)), tmp_path)
    assert found.size_bytes[found.parent[found.calls["end"]]].tolist() == [cut, cut]


@pytest.mark.parametrize(("limit", "conversations"), [(3, 3), (2, 6)])
def test_conversations_beyond_those_that_are_held_open_start_afresh(tmp_path, monkeypatch, limit, conversations):
    monkeypatch.setattr(trace, "_OPEN_CONVERSATIONS", limit)
    bodies = [body for turn in zip(*(turns(name, 2, 10, 10) for name in "abc"), strict=True) for body in turn]
    assert traced(log_of(every(1, bodies)), tmp_path).calls["conversation"].max() == conversations


def test_a_log_or_an_arrivals_file_may_be_only_so_long(tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "MAX_CALLS", 3)
    monkeypatch.setattr(arrivals, "MAX_ARRIVALS", 3)

    def read_times(count):
        (tmp_path / "a.csv").write_text("\n".join(["timestamp", *map(str, range(count))]), encoding="utf-8")
        return arrivals.read_arrivals(tmp_path / "a.csv")

    assert len(read_times(3)) == len(traced(log_of(every(1, small(3, 10))), tmp_path).calls) == 3
    with pytest.raises(CapkitError, match="over 3 calls"):
        traced(log_of(every(1, small(4, 10))), tmp_path)
    with pytest.raises(CapkitError, match="over the limit"):
        read_times(5)


def test_times_may_span_five_years(tmp_path):
    path, years_s = tmp_path / "a.csv", 5 * 365 * 86_400
    path.write_text(f"timestamp\n{START_S + 1}\n{START_S + 1 + years_s}\n", encoding="utf-8")
    assert arrivals.read_arrivals(path).span_s == years_s
    path.write_text(f"timestamp\n{START_S}\n{START_S + 1 + years_s}\n", encoding="utf-8")
    with pytest.raises(CapkitError, match="years away"):
        arrivals.read_arrivals(path)


@pytest.mark.parametrize(("fitted", "is_exact"), [(20, True), (21, False)])
def test_a_replay_checks_the_model_on_the_logs_first_calls(tmp_path, monkeypatch, fitted, is_exact):
    monkeypatch.setattr(logged, "FITTED_CALLS", fitted)
    sample = draw_sample(log_of(every(30, small(30)), on_calls({20}, misses)), tmp_path, 3)
    assert (replay(sample)["logged_bill_error"] == 0) == is_exact


@pytest.mark.parametrize(("ttl_s", "waits_s"), [(600, [660]), (601, [])])
def test_a_replay_waits_just_past_a_lifetime_that_is_short_enough(monkeypatch, ttl_s, waits_s):
    waited_s = []
    monkeypatch.setattr(follow_ups, "_waited", lambda until_s: waited_s.append(until_s - follow_ups.time.time()))
    options = {"routes": {"gateway": {"api": "chat"}}, "traffic": {"calls_per_day": 160, "ttl_s": ttl_s}}
    summary = replay(rows(3, prefix=11_000, ttl="1h"), reports(in_chat), **options)
    assert waited_s == pytest.approx(waits_s, abs=20)
    assert summary["follow_up_calls"] == 2 * 5 * len(waits_s)
    assert codes(summary) == {("cache_ttl_unverified", "review")}


@pytest.mark.parametrize(("caches", "expected"), [(2, set()), (3, {("cache_partial", "loss")})])
def test_a_behaviour_must_explain_more_than_chance_would_by_trying_every_edit(caches, expected):
    # In a log with no other miss, one early write too many may be an eviction, and two are scatter.
    in_turn = cycle(range(caches))
    log = log_of(every(11, small(200)), lambda body, provider: provider(body, next(in_turn)))
    assert codes(audit(log)) == expected


def test_scatter_is_settled_by_ten_prefixes_sent_eight_times_and_known_to_half_a_cache():
    in_turn = cycle(range(4))
    summary = replay(rows(10, prefix=3000), lambda body, provider: provider(body, next(in_turn)))
    assert summary["follow_up_calls"] == 2 * 10 * 8

    def gap_usd(caches):
        return 30 * 3000 * 3.45 / 1e6 * (expected_writes(4000, 86_400, 300, caches=caches) - 1)

    assert gap_range(summary) == pytest.approx([gap_usd(3.5), gap_usd(4.5)], rel=0.01)


@pytest.mark.parametrize(("between", "is_compared"), [(254, True), (255, False)])
def test_a_turn_is_compared_with_its_last_while_that_is_remembered(between, is_compared):
    def turn(clock):
        said = [{"role": "user", "content": f"At {clock}. " + "Please help. " * 30}]
        said += [{"role": "assistant", "content": "Yes."}, question(0)]
        return Request("messages", {"model": CLAUDE, "messages": said})

    finder, first = ChangeFinder(), turn("09:30")
    for conversation in range(between + 1):
        finder.learn("app", conversation, first, 0)
    assert finder.learn("app", 0, turn("09:31"), 0) == is_compared


def test_the_longest_timestamp_is_known_by_its_last_digit():
    stamps = (f"At 2027-01-31T09:30:00.12345678{digit}Z. " for digit in "12")
    finder, requests = ChangeFinder(), [Request("messages", request(0, 100, start=stamp)) for stamp in stamps]
    assert [finder.learn("app", at, one, 0) for at, one in enumerate(requests)] == [False, True]
    [([change], _)] = finder.repairs("app", requests[1])
    assert change.kind == "a timestamp"


@pytest.mark.parametrize(("framing", "is_whole"), [(8, True), (9, False)])
def test_a_write_of_all_but_the_framing_is_the_whole_prompt_and_sizes_no_shorter_prefix(tmp_path, framing, is_whole):
    found = traced(with_usages(small(1), [messages_usage(framing, 0, 2010 - framing)]), tmp_path)
    found = replace(found, rules=[model_facts(CLAUDE)])
    assert count_tokens([found], found)[found.calls["head"]] == (2000 if is_whole else 2010 - framing)


@pytest.mark.parametrize(("limit_bytes", "is_compared"), [(8000, True), (7998, False)])
def test_large_requests_are_forgotten_sooner(monkeypatch, limit_bytes, is_compared):
    monkeypatch.setattr(changes, "_REMEMBERED_BYTES", limit_bytes)

    def turn(clock):
        said = [{"role": "user", "content": f"At {clock}. ".ljust(992, "x")}]
        said += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
        return Request("messages", {"model": CLAUDE, "messages": said})

    finder = ChangeFinder()
    for conversation in range(4):
        finder.learn("app", conversation, turn("09:30"), 0)
    assert finder.learn("app", 0, turn("09:31"), 0) == is_compared


def counted(time_s, read, stored, plain=3, conversation="a"):
    usage = messages_usage(plain, read, stored - read)
    return {"timestamp": START_S + time_s, "conversation": conversation, "model": CLAUDE, "usage": usage}


def inferred(log, folder):
    [served] = audit_logs(write_lines(folder / "log.jsonl", log), Config()).served.values()
    return served


@pytest.mark.parametrize(("read", "is_source"), [(10_000, True), (10_001, False)])
def test_an_entry_that_is_a_little_shorter_than_a_read_is_its_source(tmp_path, read, is_source):
    served = inferred([counted(0, 0, 9000), counted(10, read, 12_000)], tmp_path)
    # A read that nothing wrote leaves the model far above the bill.
    assert served.fits_its_bill().tolist() == [is_source]


@pytest.mark.parametrize(("growing", "is_history"), [(9, True), (8, False)])
def test_uncached_prompts_are_a_history_only_if_they_nearly_always_grow(tmp_path, growing, is_history):
    log = [
        counted(10 * number + turn, 0, 0, 5000 + turn * (500 if number < growing else -500), f"c{number}")
        for number in range(10)
        for turn in range(2)
    ]
    assert inferred(log, tmp_path).demand.trace.calls["earlier"].any() == is_history


@pytest.mark.parametrize(
    ("factor", "prompts", "fits"),
    [(0.91, True, True), (0.9, True, False), (2, True, True), (1.11, False, True), (1.12, False, False)],
)
def test_the_model_prices_a_fix_only_if_it_comes_close_to_the_bill(tmp_path, factor, prompts, fits):
    log = log_of(every(30, small(9)))
    served = inferred(log if prompts else usage_alone(log), tmp_path)
    billed = replace(served.logged, call_usd=served.logged.call_usd * factor)
    assert replace(served, logged=billed).fits_its_bill().tolist() == [fits]


@pytest.mark.parametrize(("sessions", "is_moved"), [(10, True), (9, False)])
def test_an_id_that_is_in_use_for_a_small_part_of_the_log_is_a_sessions(sessions, is_moved):
    bodies = (request(number, 2000, start=f"Account a{number // 11:06}f. ") for number in range(11 * sessions))
    assert [fix["fix"] for fix in audit(log_of(every(20, bodies)))["fixes"]] == ["move_id"] * is_moved


@pytest.mark.parametrize(("whole", "tail"), [(2, 100), (1, 600)])
def test_the_tail_that_a_model_never_reads_is_that_of_its_best_reads(tmp_path, whole, tail):
    bodies = [chat_request(0, 4000, model=OLDER_GPT)] * 12
    reads = [0] + [3900] * whole + [3400] * (11 - whole)
    usages = [{"prompt_tokens": 4000, "prompt_tokens_details": {"cached_tokens": read}} for read in reads]
    log = traced(with_usages(bodies, usages), tmp_path)
    log = replace(log, rules=[replace(model_facts(OLDER_GPT), step_tokens=1)])
    assert count_tokens([log], log)[log.calls["end"][0]] == 4000 - tail


@pytest.mark.parametrize(
    ("first", "span", "is_days"),
    [(43_000.5, 99, True), (42_999.5, 99, False), (49_999.5, 99, True), (50_000.5, 99, False), (46_000.5, 100, False)],
)
def test_numbers_that_could_be_a_spreadsheets_dates_are_not_taken_for_seconds(tmp_path, first, span, is_days):
    (path := tmp_path / "a.csv").write_text(f"timestamp\n{first}\n{first + span}\n", encoding="utf-8")
    with pytest.raises(CapkitError, match="count of days") if is_days else nullcontext():
        assert arrivals.read_arrivals(path).span_s == span
