"""Cases in which a plausible shortcut gives the wrong dollars or blames the wrong party, each with its look-alike."""

import random
import time
from functools import cache

import pytest
from simulated import days, gateways
from simulated.gateways import chain, charges, faithful, in_chat, reports, strips_markers
from simulated.provider import NEWER_GPT, Provider, parts
from simulated.requests import as_rows, chat_request, conversation, request, rows
from summaries import (
    audit,
    codes,
    draw_sample,
    findings,
    gap,
    gap_range,
    investigate,
    losses,
    replay,
    replay_routes,
)

DOWNGRADED = {("cache_ttl_downgraded", "loss")}


def third_turns(count, signed):
    """Each reads 7,400 tokens that its conversation's previous turn wrote, and adds 1,200."""
    return [conversation(f"c{number}", 3, system=5000, turn=1200, signed=signed)[-1] for number in range(count)]


@pytest.mark.parametrize("signed", [False, True])
def test_a_moved_marker_costs_the_same_whether_or_not_the_history_is_signed(signed):
    sandbox = {"faults": ["marker-moved"], "pace": 0}
    summary = investigate(third_turns(40, signed), sandbox=sandbox, traffic={"calls_per_day": 10_000})
    assert gap(summary) == pytest.approx(300_000 * 7400 * (3.75 - 0.3) / 1e6, rel=0.05)
    assert losses(summary, "gateway") & {"cache_never_read", "cache_partial"}


@pytest.mark.parametrize("gateway", [faithful, gateways.own_account])
def test_signed_rows_replayed_again_within_the_lifetime_cost_the_same(gateway):
    sample, provider = third_turns(20, signed=True), Provider()
    first = replay(sample, gateway, provider=provider)
    again = replay(sample, gateway, provider=provider)
    assert (codes(again), gap(again)) == (set(), 0)
    assert again["routes"]["direct"]["monthly_usd"] == pytest.approx(first["routes"]["direct"]["monthly_usd"], rel=0.01)


@pytest.mark.parametrize("calls", [(2, 5), (4, 11), (9, 13)])
def test_two_evictions_in_ten_rows_are_no_gap_and_no_blame(calls):
    summary = replay(rows(10), gateways.evicted_before(*calls))
    assert (codes(summary), gap(summary)) == (set(), 0)


def slow_at_first(gateway, slow_s=0.4):
    """Hold every call until `slow_s` after the route's first, as a cold connection or a waking server does."""
    ready_s = cache(lambda: time.monotonic() + slow_s)

    def slow(request, provider):
        time.sleep(max(0, ready_s() - time.monotonic()))
        return gateway(request, provider)

    return slow


@pytest.mark.parametrize(
    ("gateway", "expected", "usd"),
    [(strips_markers, {("cache_not_delivered", "loss")}, 9717), (faithful, set(), 0)],
)
def test_a_slow_start_says_nothing_about_caching(gateway, expected, usd):
    summary = replay(rows(), slow_at_first(gateway), slow_at_first(faithful), replay={"max_usd": 10_000})
    assert (codes(summary), gap(summary)) == (expected, pytest.approx(usd, rel=0.002))


def replay_with_the_lifetime_hidden(gateway):
    """As through Portkey's Chat API. The short lifetime is one second, so that waiting it out is quick."""
    return replay(
        rows(10, prefix=11_000, ttl="1h"),
        chain(reports(lambda usage: in_chat(usage, inclusive=False)), gateway),
        provider=Provider(short_ttl_s=1),
        routes={"gateway": {"api": "chat"}},
        traffic={"calls_per_day": 160, "ttl_s": 1},
    )


def test_a_downgrade_that_usage_hides_is_settled_by_waiting():
    summary = replay_with_the_lifetime_hidden(gateways.drops_the_hour)
    # The route writes on all 160 calls of a day. The baseline writes 1.2 times, for an hour, and reads on the rest.
    assert gap(summary) == pytest.approx(30 * 11_000 * (160 * 3.75 - 1.2 * 6 - 158.8 * 0.3) / 1e6, rel=0.03)
    assert {found for found in codes(summary) if found[0].startswith("cache")} == DOWNGRADED


def test_an_hour_that_usage_hides_is_confirmed_by_waiting():
    summary = replay_with_the_lifetime_hidden(faithful)
    assert not [code for code, _ in codes(summary) if code.startswith("cache")]
    assert (gap(summary), gap_range(summary)) == (0, [0, 0])


@pytest.mark.parametrize(
    ("gateway", "expected"),
    [(gateways.drops_the_hour_on_messages, DOWNGRADED), (faithful, set())],
)
def test_an_hour_that_is_kept_on_the_system_prompt_and_lost_on_messages(gateway, expected):
    sample = [row for name in "ab" for row in conversation(name, 4, turn=500, ttls=("1h", "1h"))]
    assert codes(replay(sample, gateway)) == expected


def test_the_newer_gpt_reads_an_unmarked_system_prompt_so_missing_half_the_time_is_expensive():
    # Five calls of every ten, so that the share is a half in whatever part of the run is measured.
    rng = random.Random(0)
    half = {start + place for start in range(0, 2000, 10) for place in rng.sample(range(10), 5)}
    sample = rows(60, make=chat_request, prefix=30_000, model=NEWER_GPT)
    summary = replay(sample, gateways.on_calls(half, gateways.misses), api="chat")
    true_usd = 120_000 / 2 * 30_000 * (1.5 - 0.12) / 1e6
    assert gap(summary) == pytest.approx(true_usd, rel=0.15)
    assert gap_range(summary)[0] <= true_usd <= gap_range(summary)[1]
    assert codes(summary) == {("cache_partial", "loss")}


def attributed(number):
    """A request that opens as Claude Code's do, with a block that varies and that the provider ignores."""
    header = f"x-anthropic-billing-header: cc_version=2.1.358.{number:03x}; cc_entrypoint=sdk-cli;"
    return request(number) | {"system": parts(header) + request(number)["system"]}


def test_reshaping_an_attribution_block_loses_the_whole_cache():
    summary = replay(as_rows(map(attributed, range(20))), gateways.joins_system_blocks)
    assert gap(summary) == pytest.approx(30 * 3999 * 30_000 * (3.75 - 0.3) / 1e6, rel=0.01)
    assert losses(summary, "gateway") & {"cache_never_read", "cache_partial"}
    assert not codes(summary, "direct")


def test_an_attribution_block_that_is_passed_on_is_no_change_of_prefix():
    summary = replay(as_rows(map(attributed, range(20))))
    assert (codes(summary), gap(summary)) == (set(), 0)
    assert summary["routes"]["direct"]["cached_share"] > 0.9


@pytest.mark.parametrize("percent", [5, -20])
def test_a_fee_or_discount_that_shows_only_in_charges_enters_the_gap(percent):
    summary = replay(rows(), charges(factor=1 + percent / 100))
    usd = summary["routes"]["direct"]["monthly_usd"] * percent / 100
    assert gap(summary) == pytest.approx(usd, rel=0.01)
    assert gap_range(summary) == pytest.approx([usd, usd], rel=0.05)
    assert [finding["code"] for finding in findings(summary)] == ["price_differs"]


def test_a_fee_that_is_both_configured_and_charged_counts_once():
    summary = replay(rows(), charges(factor=1.05), routes={"gateway": {"prices": {"fee_percent": 5}}})
    assert gap(summary) == pytest.approx(0.05 * summary["routes"]["direct"]["monthly_usd"], rel=0.01)
    assert not codes(summary)


def test_many_tenants_in_a_small_sample_are_no_changing_prompt(tmp_path):
    log = days.log_of(days.tenants(visits=300, count=300))
    summary = replay(draw_sample(log, tmp_path, size=50), traffic=None)
    assert (codes(summary), gap(summary)) == (set(), 0)


def test_a_prompt_that_changes_on_every_logged_call_is_found_in_a_small_sample(tmp_path):
    stamped = (request(n, 2000, start=f"It is {n // 12:02}:{n % 12 * 5:02}. ") for n in range(288))
    log = days.log_of(days.every(299, stamped))
    summary = replay(draw_sample(log, tmp_path, size=50), traffic=None)
    assert ("cache_prefix_changed", "review") in codes(summary)
    assert (losses(summary), gap(summary)) == (set(), 0)


def test_a_log_of_gpt_calls_spread_over_four_caches_is_a_priced_loss():
    day, scattered = days.gpt_agent(), gateways.scatters(4)
    summary = audit(days.log_of(day, scattered))
    assert codes(summary) == {("cache_partial", "loss")}
    assert findings(summary)[0]["monthly_usd"] == pytest.approx(days.true_gap_usd(day, scattered), rel=0.1)


def test_a_log_of_gpt_calls_on_one_cache_has_no_finding():
    assert not codes(audit(days.log_of(days.gpt_agent())))


def counted(gateway, received):
    def counting(request, provider):
        received.append(request)
        return gateway(request, provider)

    return counting


@pytest.mark.parametrize("ttl", [None, "1h"])
def test_a_healthy_route_gets_its_rows_and_their_repeats_and_no_more(ttl):
    direct, gateway = [], []
    replay(rows(20, prefix=3000, ttl=ttl), counted(faithful, gateway), counted(faithful, direct))
    assert (len(direct), len(gateway)) == (25, 25)


def test_a_healthy_route_gets_no_more_for_being_beside_a_faulty_one():
    received = []
    routes = {"direct": faithful, "healthy": counted(faithful, received), "faulty": gateways.scatters(4)}
    replay_routes(rows(20, prefix=3000), routes)
    assert len(received) == 25


@pytest.mark.parametrize("gateway", [faithful, strips_markers, gateways.scatters(4)], ids=["fine", "lost", "unclear"])
def test_a_finished_run_sends_nothing_and_says_the_same(tmp_path, gateway):
    sample, provider = rows(10, prefix=3000), Provider()
    first = replay(sample, gateway, folder=tmp_path)
    again = replay(sample, gateway, folder=tmp_path, provider=provider)
    assert provider.calls == 0
    assert (again["routes"], again["findings"]) == (first["routes"], first["findings"])


def beside_a_scattered_baseline(follow_ups):
    """The baseline's three extra writes come first, which shows its four caches but is too few for the paired test."""
    opening = iter(range(4))
    settings = {"concurrency": 1, "follow_ups": follow_ups}

    def scattered(request, provider):
        return provider(request, cache=next(opening, provider.random.randrange(4)))

    return replay(rows(100, prefix=3000), faithful, scattered, replay=settings)


def test_a_healthy_route_does_not_inherit_the_scatter_of_its_baseline():
    summary = beside_a_scattered_baseline(follow_ups=True)
    assert (codes(summary, "direct"), codes(summary, "gateway")) == ({("cache_partial", "loss")}, set())
    assert gap(summary) == pytest.approx(-39.3, rel=0.1)


def test_without_follow_ups_the_range_allows_that_only_the_baseline_scatters():
    summary = beside_a_scattered_baseline(follow_ups=False)
    assert (codes(summary, "gateway"), gap(summary)) == (set(), 0)
    assert gap_range(summary)[0] < -30


def test_a_lifetime_that_is_lost_on_some_writes_is_for_review_and_in_the_range():
    sample = [row for name in "ab" for row in conversation(name, 5, system=2000, turn=500, ttls=("1h", "1h"))]
    summary = replay(sample, gateways.on_calls({3}, gateways.drops_the_hour), traffic={"calls_per_day": 100})
    assert codes(summary) == {("cache_ttl_downgraded", "review")}
    assert (gap(summary), findings(summary)[0]["monthly_usd"]) == (0, None)
    assert gap_range(summary) != [0, 0]


def test_a_marker_that_the_route_adds_behind_the_same_entries_is_named():
    bodies = (gateways.without("cache_control", conversation(name, 1)[0]["request"]) for name in "abcdefgh")
    sample = as_rows(body | {"cache_control": {"type": "ephemeral"}} for body in bodies)
    summary = replay(sample, gateways.marks_the_system_prompt)
    assert codes(summary) == {("cache_markers_changed", "info")}
    assert gap(summary) < 0
