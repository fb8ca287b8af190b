import json

import pytest
from cache_runs import chat_usage, codes, faithful, request, rows, settings, stripped, studied, text, usage, write_log
from capkit.cache.tables import break_table

from capkit import CapkitError
from capkit.cost.audit import audit, lifetime_choice
from capkit.plots.costs import density, log_density
from capkit.show import audit as show_audit
from capkit.show import costs, page

WRITE, READ = usage(written=3000), usage(read=3000)


def body(number=0, **more):
    return request(number, prefix=3000, **more)


@pytest.fixture
def audited(tmp_path):
    return lambda entries, config=None: audit(write_log(tmp_path / "log.jsonl", entries), config or settings())


@pytest.fixture
def shown(monkeypatch):
    pieces = []
    monkeypatch.setattr(page, "display", lambda data, **_: pieces.append(data["text/plain"]))
    return pieces


def test_a_changed_prompt_an_expiry_and_the_route_are_told_apart(audited):
    entries = [(0, body(), WRITE), (60, body(1), READ), (999, body(2), WRITE), (1060, body(3), WRITE)]
    entries.append((1120, body(4, start="Order 7781234. "), WRITE))
    for order in (entries, [entries[1], entries[0], *entries[2:]]):
        causes = sorted(break_table(audited(order).calls)["cause"])
        assert causes == ["expired", "our prompt changed", "the route (the same prefix still missed)"]


def test_a_few_minutes_stretched_to_a_day_start_cold_only_once(tmp_path):
    log = write_log(tmp_path / "log.jsonl", [(20 * n, request(n), usage(plain=30_010)) for n in range(6)])
    [finding] = audit(log, settings(calls_per_day=4000)).findings
    assert finding.monthly_usd == pytest.approx(9717, rel=0.002)


def test_a_day_of_stripped_markers_is_priced_from_its_own_times(audited):
    found = audited([(240 * n, body(n), usage(3010)) for n in range(360)])
    assert codes(found) == {("cache_not_delivered", "loss")}
    assert found.findings[0].monthly_usd == pytest.approx(30 * (360 * 0.0081 - 0.01035), rel=0.01)


def test_a_short_log_gives_no_monthly_figure_unless_traffic_is_given(audited):
    entries = [(20 * n, body(n), READ if n else WRITE) for n in range(10)]
    [short], [told] = (audited(entries, config).routes.values() for config in (None, settings(calls_per_day=1000)))
    assert short["monthly_usd"] is None
    assert told["monthly_usd"] == pytest.approx(30 * (1000 * (30 + 900 + 750) + 3000 * 3.45) / 1e6, rel=1e-3)


def test_on_one_host_only_the_responses_api_is_flagged(audited):
    entries = []
    for place, (api, tier) in enumerate(
        (api, tier) for api in ("chat/completions", "responses") for tier in ("default", "flex")
    ):
        for n, cached in enumerate((0, 3456, 3456, 0, 3456, 3584)):
            prompt = [
                {
                    "role": "user",
                    "content": [{"type": "text", "text": text(4000), "cache_control": {"type": "ephemeral"}}],
                }
            ]
            sent = {
                "model": "DeepSeek-V4.1-Flash",
                "service_tier": tier,
                "input" if api == "responses" else "messages": prompt,
            }
            responses = {"input_tokens": 4010, "input_tokens_details": {"cached_tokens": 0}, "output_tokens": 9}
            more = {"url": f"https://api.example.com/v1/{api}", "workload": tier}
            entries.append(
                (200 * place + 30 * n, sent, responses if api == "responses" else chat_usage(4010, cached), more)
            )
    [finding] = audited(entries).findings
    assert (finding.route, finding.code, finding.severity) == (
        "api.example.com responses DeepSeek-V4.1-Flash",
        "cache_not_delivered",
        "loss",
    )
    assert (finding.workloads, finding.count) == (("default", "flex"), 12)


def test_sparse_traffic_that_only_writes_is_told_to_ask_for_an_hour(audited):
    found = audited([(900 * n, body(n), WRITE) for n in range(96)])
    assert codes(found) == {("cache_never_read", "review")}
    assert "expire" in found.findings[0].message
    assert list(lifetime_choice(found)["cheapest"]) == ["1 hour"]


def test_pauses_show_a_downgrade_that_usage_does_not(audited):
    def entries(after_a_pause):
        return [
            (900 * (n // 2) + 60 * (n % 2), body(n, ttl="1h"), READ if n % 2 else after_a_pause if n else WRITE)
            for n in range(12)
        ]

    assert codes(audited(entries(WRITE))) == {("cache_ttl_downgraded", "loss")}
    assert not codes(audited(entries(READ)))


def test_a_repeated_prompt_that_never_asks_is_pointed_out(audited):
    assert codes(audited([(60 * n, body(n) | {"system": text(3000)}, usage(3010)) for n in range(9)])) == {
        ("cache_not_asked", "info")
    }


def test_failed_calls_and_a_torn_line_are_left_out(tmp_path):
    path = write_log(
        tmp_path / "log.jsonl", [(0, body(), usage(0), {"status": 529}), (30, body(), WRITE), (60, body(), READ)]
    )
    path.write_text(path.read_text(encoding="utf-8") + '{"timest', encoding="utf-8")
    found = audit(path, settings())
    assert (found.findings, sum(found.left_out.values())) == ([], 2)


def test_a_log_without_usage_is_refused(audited):
    with pytest.raises(CapkitError, match="token counts"):
        audited([(0, body(), {})])


def test_the_logs_page_holds_no_prompt_text(audited, shown, tmp_path):
    found = audited([(60 * n, body(n, start=f"Dear Canary, it is 10:{n:02}. "), WRITE) for n in range(9)])
    for section in (show_audit.answer, show_audit.working, show_audit.lifetimes):
        section(found)
    costs.delivery(found.calls), costs.causes(found.calls), show_audit.provenance(found, tmp_path / "log.jsonl")
    assert "a timestamp" in "".join(shown) and "Canary" not in "".join(shown) + repr(found.findings)
    assert log_density(found).axes[0].lines


@pytest.mark.parametrize(
    ("routed", "says"),
    [
        (stripped(), "costs USD 9,717 a month more than the baseline (range USD 8,884 to USD 9,717)"),
        (faithful(), "costs the same as the baseline"),
        ([chat_usage(30_010, None)] * 20, "From fully cached to uncached, it is USD 0 to USD 9,717"),
        ([None] * 20, "only 0% of the traffic"),
    ],
)
def test_the_replays_sections(shown, routed, says):
    found = studied(rows(), faithful(), routed)
    costs.delivery(found.calls), costs.causes(found.calls)
    for section in (costs.working, costs.lifetimes, costs.assumptions):
        section(found)
    assert says in "".join(shown)
    assert density(found).axes[0].lines


def test_the_notebook_runs_on_the_example_log(run_notebook, tmp_path):
    run_notebook("cache", tmp_path, run_dir=tmp_path / "run")
    summary = json.loads((tmp_path / "run" / "summary.json").read_text(encoding="utf-8"))
    assert summary["simulated"] is True
    assert all(route["monthly_usd"] > 0 and 0 <= route["cached_share"] <= 1 for route in summary["routes"].values())
