import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from json_lines import read_lines

from capkit import CapkitError, cache_writes
from capkit.apis.models import Model
from capkit.cache.arrivals import Arrivals, days_covered, read_arrivals
from capkit.cache.expected import daily_writes, expected_writes
from capkit.cache.model import Behaviour, Cache, Play
from capkit.config.sections import Traffic
from capkit.trace import CALL, Group, Trace


def blocks_read(times_s, prompts, ttl_s, refresh, delay_s=0):
    """How many of its blocks each call reads from a cache that matches any prefix. A prompt lists its blocks."""
    numbers, parent, depth = {}, [0], [0]
    calls = np.zeros(len(prompts), CALL)
    for at, prompt in enumerate(prompts):
        prefix = 0
        for block in prompt:
            if (prefix, block) not in numbers:
                numbers[prefix, block] = len(parent)
                parent.append(prefix)
                depth.append(depth[prefix] + 1)
            prefix = numbers[prefix, block]
        calls["end"][at] = prefix
    calls["time_s"], depth = times_s, np.array(depth)
    rule = Model("any prefix", min_tokens=1, ttl_s=ttl_s, refresh=refresh)
    trace = Trace(calls, [Group("", "", "", "chat", False)], [], np.array(parent), depth, depth, [rule], depth)
    cache = Cache(Play(trace, [Behaviour()]), np.zeros(len(calls), int), np.full(len(calls), delay_s))
    return depth[cache.hits()].tolist()


def by_the_definition(times, ttl, refresh):
    writes, expiry = [], -np.inf
    for time in times:
        writes.append(time >= expiry)
        if writes[-1] or refresh:
            expiry = time + ttl
    return writes


@given(st.lists(st.integers(0, 12), max_size=120), st.integers(0, 10), st.booleans())
def test_writes_follow_the_definition(gaps, ttl, refresh):
    times = np.cumsum(gaps)
    assert cache_writes(times, ttl, refresh).tolist() == by_the_definition(times, ttl, refresh)


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 15)), min_size=1, max_size=200), st.booleans())
def test_many_prefixes_at_once_equal_each_alone(calls, refresh):
    times, prefixes = map(np.array, zip(*calls, strict=True))
    alone = sum(sum(by_the_definition(sorted(times[prefixes == one]), 30, refresh)) for one in set(prefixes))
    assert Arrivals("", times, {"prefix": prefixes}).miss_rate(None, "prefix", 30, refresh) == alone / len(calls)


def test_an_arrival_exactly_at_expiry_misses_whatever_floats_say():
    assert cache_writes([0.1, 300.1, 600.099], 300).tolist() == [True, True, False]
    assert cache_writes(np.array(["2027-01-01T00:00", "2027-01-01T00:05"], "datetime64[s]"), 300).all()


@pytest.mark.parametrize(("times", "ttl"), [([2, 1], 5), ([1, np.nan], 5), (["noon"], 5), ([[1]], 5), ([1], -1)])
def test_unsorted_or_missing_times_are_refused(times, ttl):
    with pytest.raises(CapkitError):
        cache_writes(times, ttl)


@pytest.mark.parametrize(
    ("traffic", "caches", "fixed", "refreshed"),
    [
        ({"arrivals": "even"}, 1, 286, 1),
        ({}, 1, 269.1, 1),
        ({"hours_per_day": 8}, 1, 94.1, 1),
        ({"hours_per_day": 2, "bursts": 2}, 1, 24, 2),
        ({}, 4, 895.6, 127.6),
        ({}, 16, 2143, 1682.5),
        ({}, 64, 3287.8, 3221),
    ],
)
def test_writes_a_day_for_4000_calls(traffic, caches, fixed, refreshed):
    writes = [daily_writes(4000, Traffic(**traffic), 300, refresh, caches) for refresh in (False, True)]
    assert writes == pytest.approx([fixed, refreshed], abs=0.06)


@pytest.mark.parametrize("refresh", [False, True])
@pytest.mark.parametrize(
    ("calls", "active_s", "caches"), [(4000, 86_400, 16), (300, 28_800, 1), (200, 3600, 2), (3, 100, 2)]
)
def test_the_closed_forms_agree_with_simulation(calls, active_s, caches, refresh):
    rng, days = np.random.default_rng(1), []
    for _ in range(60):
        streams = [np.sort(rng.uniform(0, active_s, rng.poisson(calls / caches))) for _ in range(caches)]
        days.append(sum(cache_writes(times, 300, refresh).sum() for times in streams))
    error = 3.5 * np.std(days) / np.sqrt(len(days)) + 0.02
    assert np.mean(days) == pytest.approx(expected_writes(calls, active_s, 300, refresh, caches), abs=error)


def test_real_times_dealt_over_several_caches_agree_with_the_closed_form():
    times = np.random.default_rng(2).uniform(0, 10 * 86_400, 40_000)
    assert Arrivals("", times, {}).miss_rate(None, None, 300, True, 1 / 16) == pytest.approx(1682.5 / 4000, rel=0.03)


def test_under_a_fixed_lifetime_each_entry_is_a_whole_prefix_that_lives_from_its_own_write():
    assert blocks_read([0, 50, 70, 80, 110], ["ab", "ac", "ac", "ab", "ac"], 60, refresh=False) == [0, 1, 2, 1, 1]


def test_an_entry_is_readable_once_its_call_has_begun_to_answer():
    assert blocks_read([200, 204, 205], "xxx", 60, refresh=True, delay_s=5) == [0, 0, 1]


def test_a_working_week_is_five_days_and_an_hour_is_no_day():
    week = np.concatenate([day * 86_400 + np.arange(9 * 3600, 17 * 3600, 600) for day in range(5)])
    assert days_covered(week) == 5
    assert days_covered(np.arange(0, 1.5 * 86_400 + 1, 60)) == 1.5
    assert days_covered(np.arange(3600)) is None
    assert days_covered(np.arange(20 * 3600)) is None
    assert days_covered(np.arange(20 * 3600 + 1)) == pytest.approx(20 / 24)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "timestamp\n1800000000\n1800000090.5\n"),
        ("a.csv", "Time;Prefix\r\n1800000000,0;a\r\n\r\n1800000090,5;a\r\n"),
        ("a.csv", "timestamp\n1800000090500\n1800000000000\n"),
        ("a.csv", "Export\nTIMESTAMP,x\n2027-01-15 08:00:00,1\n2027/01/15T09:01:30.5+01:00,2\n"),
        ("a.txt", "2027-01-15T08:00:00Z\n\n2027-01-15T08:01:30.5Z\n"),
        ("a.csv", "Created\n1/15/2027 8:00:00.0\n1/15/2027 8:01:30.5\n"),
        ("a.json", "[1800000000, 1800000090.5]"),
        ("a.log", '{"ts": 5, "labels": {"team": "a"}}\n{"ts": 95.5}\n'),
        ("a.jsonl", '{"timestamp": 0, "hash_ids": [1]}\n{"timestamp": 90500, "hash_ids": [1]}\n'),
        ("a.jsonl", '{"timestamp": "2027-01-15T08:00:00Z"}\n{"timestamp": "2027-01-15T08:01:30.5Z"}\n'),
        ("a.jsonl", "".join(f'{{"timestamp": {t}, "request": {{"model": "m", "messages": []}}}}\n' for t in (5, 95.5))),
    ],
)
def test_times_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8-sig")
    assert read_arrivals(tmp_path / name).span_s == pytest.approx(90.5)


@pytest.mark.parametrize(
    "content", ["timestamp,x\n5,1\n,2\n", "timestamp\n2027-01-15\n01/02/2027 10:00\n", "timestamp\n5\ninf\n"]
)
def test_a_missing_or_ambiguous_time_names_its_line(tmp_path, content):
    (tmp_path / "a.csv").write_text(content.replace(",x", ",prefix"), encoding="utf-8")
    with pytest.raises(CapkitError, match="line 3"):
        read_arrivals(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        ("1800000000 0 1800000009", "line 3.*years away"),
        ("2027-01-15 2027-01-16", "no time of day"),
        ("46388.25 46389.5", "spreadsheet"),
        ("01/02/2027T10:00 02/02/2027T10:00", "more than one way"),
    ],
)
def test_times_that_would_give_a_wrong_volume_are_refused(tmp_path, times, cause):
    (tmp_path / "a.csv").write_text("\n".join(["timestamp", *times.split()]).replace("T", " "), encoding="utf-8")
    with pytest.raises(CapkitError, match=cause):
        read_arrivals(tmp_path / "a.csv")


@pytest.mark.slow
def test_every_reference_value_of_the_real_traces(shared_data):
    folder = shared_data / "traces"
    with open(folder / "cache_reference_values.csv", encoding="utf-8") as file:
        references = [row for row in csv.DictReader(file) if row["at_expiry"] == "miss"]
    traces = {
        name: read_arrivals(folder / name) if name.endswith("csv") else read_lines(folder / name)
        for name in {row["trace"] for row in references}
    }
    hit_if_refreshed = {(r["trace"], r["ttl_s"]): int(r["tokens_hit"]) for r in references if r["mode"] == "refresh"}
    for row in references:
        trace, ttl_s, refresh = traces[row["trace"]], int(row["ttl_s"]), row["mode"] == "refresh"
        if row["unit"] == "request":
            writes = int(cache_writes(trace.ticks / 1e6, ttl_s, refresh).sum())
            found = (writes, len(trace) - writes, 30_000 * (len(trace) - writes))
        else:
            times_s, prompts = zip(*((call["timestamp"] / 1000, call["hash_ids"]) for call in trace), strict=True)
            reads = blocks_read(times_s, prompts, ttl_s, refresh)
            hit = sum(min(512 * read, call["input_length"]) for read, call in zip(reads, trace, strict=True))
            found = (sum(len(call["hash_ids"]) for call in trace) - sum(reads), sum(reads), hit)
        expected = (int(row["writes"]), int(row["reads"]), int(row["tokens_hit"]))
        if row["unit"] == "request" or refresh:
            assert found == expected, row
        else:  # the reference expires block by block, and loses a prefix with its first block
            assert expected[2] <= found[2] <= hit_if_refreshed[row["trace"], row["ttl_s"]], row
    assert len(references) == 24


def test_an_office_day_with_quiet_ends_is_a_whole_day_and_a_busy_part_of_one_is_not():
    office_s = np.arange(9 * 3600, 17 * 3600, 60)
    assert days_covered(np.array([3 * 3600, *office_s, 20 * 3600])) == 1
    assert days_covered(office_s) is None
