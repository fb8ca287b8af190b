"""What cache.ipynb finds in a production log, and what it says that costs."""

import json

import pytest
from json_lines import write_lines
from simulated import gateways
from simulated.answers import chat_usage
from simulated.days import call, every, log_of, true_gap_usd, true_monthly_usd
from simulated.gateways import strips_markers
from simulated.requests import marked, request, text, unmarked_request
from summaries import audit, codes, findings, read_summary

from capkit import CapkitError


def requests(count, prefix=3000, **shape):
    return [request(number, prefix, **shape) for number in range(count)]


def stamped(count):
    return [request(number, 3000, start=f"Dear Canary, it is 10:{number:02}. ") for number in range(count)]


def only_route(summary):
    [route] = summary["routes"].values()
    return route


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (log_of(every(60, stamped(12))), {("cache_prefix_changed", "review"), ("cache_never_read", "review")}),
        (log_of(every(900, requests(12))), {("cache_never_read", "review")}),
        (log_of(every(60, requests(12)), gateways.adds_a_request_id), {("cache_never_read", "loss")}),
        (log_of(every(60, requests(12))), set()),
    ],
    ids=["our prompt changes", "entries expire", "the route", "healthy"],
)
def test_the_causes_of_writes_that_are_never_read_are_told_apart(log, expected):
    assert codes(audit(log)) == expected
    assert codes(audit([log[1], log[0], *log[2:]])) == expected  # a log is written as calls end


def test_a_few_minutes_stretched_to_a_day_start_cold_only_once():
    log = log_of(every(20, requests(6, prefix=30_000)), strips_markers)
    [finding] = findings(audit(log, traffic={"calls_per_day": 4000}))
    assert finding["monthly_usd"] == pytest.approx(9717, rel=0.002)


def test_a_day_of_stripped_markers_is_priced_from_its_own_times():
    day = every(240, requests(360))
    summary = audit(log_of(day, strips_markers))
    assert codes(summary) == {("cache_not_delivered", "loss")}
    assert findings(summary)[0]["monthly_usd"] == pytest.approx(true_gap_usd(day, strips_markers), rel=0.01)
    assert only_route(summary)["monthly_usd"] == pytest.approx(true_monthly_usd(day, strips_markers), rel=0.01)
    assert only_route(summary)["monthly_usd_as_asked"] == pytest.approx(true_monthly_usd(day), rel=0.01)


def test_a_short_log_gives_no_monthly_figure_unless_traffic_is_given():
    log = log_of(every(20, requests(10)))
    assert only_route(audit(log))["monthly_usd"] is None
    told = only_route(audit(log, traffic={"calls_per_day": 4000}))
    assert told["monthly_usd"] == pytest.approx(30 * (4000 * (30 + 900 + 750) + 3000 * 3.45) / 1e6, rel=0.01)


def test_on_one_host_only_the_responses_api_is_flagged():
    prompt = [{"role": "user", "content": [marked(text(4000))]}]
    uncached = {"input_tokens": 4010, "input_tokens_details": {"cached_tokens": 0}, "output_tokens": 9}
    log = []
    for path, field in (("chat/completions", "messages"), ("responses", "input")):
        for tier in ("default", "flex"):
            body = {"model": "DeepSeek-V4.1-Flash", "service_tier": tier, field: prompt}
            for read in (0, 3456, 3456, 0, 3456, 3584):
                usage = uncached if path == "responses" else chat_usage(4010, read)
                log.append(call(30 * len(log), body, tier, url=f"https://api.example.com/v1/{path}", usage=usage))
    summary = audit(log)
    [finding] = findings(summary)
    assert codes(summary, "api.example.com responses DeepSeek-V4.1-Flash") == {("cache_not_delivered", "loss")}
    assert (finding["workloads"], finding["count"]) == (["default", "flex"], 12)


@pytest.mark.parametrize(
    ("gateway", "expected"),
    [(gateways.drops_the_hour, {("cache_ttl_downgraded", "loss")}), (gateways.faithful, set())],
)
def test_pauses_show_a_downgrade_that_usage_does_not(gateway, expected):
    in_pairs = [call(900 * (n // 2) + 60 * (n % 2), body) for n, body in enumerate(requests(24, ttl="1h"))]
    assert codes(audit(gateways.without("cache_creation", log_of(in_pairs, gateway)))) == expected


@pytest.mark.parametrize(("pause_s", "expected"), [(60, {("cache_not_asked", "info")}), (7200, set())])
def test_a_repeated_prompt_that_never_asks_is_pointed_out_if_a_marker_would_pay(pause_s, expected):
    assert codes(audit(log_of(every(pause_s, (unmarked_request(n, 3000) for n in range(9)))))) == expected


def test_failed_calls_and_a_torn_line_are_left_out(tmp_path):
    failed = call(-30, request(prefix=3000), url="https://api.example.com/v1/messages", status=529)
    path = write_lines(tmp_path / "log.jsonl", [failed, *log_of(every(30, requests(2)))])
    path.write_text(path.read_text(encoding="utf-8") + '{"timest', encoding="utf-8")
    summary = audit(path)
    assert not findings(summary)
    assert (only_route(summary)["calls"], only_route(summary)["errors"]) == (3, 1)


def test_a_log_without_usage_is_refused():
    with pytest.raises(CapkitError, match="token counts"):
        audit(every(30, requests(2)))


def test_the_notebook_names_a_changing_prompt_and_shows_none_of_its_text(run_notebook, tmp_path):
    log = write_lines(tmp_path / "log.jsonl", log_of(every(60, stamped(9))))
    page = run_notebook("cache", tmp_path, log=log, run_dir=tmp_path / "run")
    summary = read_summary(tmp_path / "run")
    assert ("cache_prefix_changed", "review") in codes(summary)
    assert summary == audit(log)
    assert "Move the timestamp" in json.dumps(page)
    assert "Canary" not in json.dumps([page, summary])


def test_the_notebook_runs_on_the_example_log(run_notebook, tmp_path):
    run_notebook("cache", tmp_path, run_dir=tmp_path / "run")
    summary = read_summary(tmp_path / "run")
    assert summary["simulated"] is True
    assert all(route["monthly_usd"] > 0 and 0 <= route["cached_share"] <= 1 for route in summary["routes"].values())
