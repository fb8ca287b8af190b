import json
import subprocess
import sys
from datetime import date

import pytest
from cache_runs import MODEL, PRICES
from hypothesis import given
from hypothesis import strategies as st

from capkit import CapkitError, load_config, read_usage
from capkit.apis.usage import Usage
from capkit.config import Config, Route
from capkit.prices import Rates, break_even_hit_rate, cost_usd, freeze_prices, worst_case_usd
from capkit.prices.lookup import look_up
from capkit.prices.rates import Tier

RATES = Rates(**PRICES)
DAY = date(2027, 1, 2)


def frozen(config, sent=MODEL, baseline=MODEL):
    return freeze_prices(config, {"direct": {baseline: baseline}, "gateway": {sent: baseline}})["gateway"][sent]


def gateway(url="http://127.0.0.1:4000", **more):
    return {"gateway": Route("chat", url, **more)}


def test_each_bucket_pays_its_own_rate():
    # LiteLLM's own charge for the same counts.
    assert cost_usd(Usage(23531, 20011, 3503, 89, 2302), RATES) == pytest.approx(0.02570505)


def test_a_long_context_tier_reprices_the_whole_request_and_the_fee_covers_everything():
    rates = Rates(**PRICES, tiers=(Tier(200_000, 2, 1.5, 2),), search_usd=0.01, fee_percent=10)
    assert cost_usd(Usage(200_000, 0, 0, 1000), rates) == pytest.approx(0.615 * 1.1)
    assert cost_usd(Usage(200_001, 1, 0, 1000, server_tool_uses=2), rates) == pytest.approx(1.2425006 * 1.1)


def test_an_unknown_count_or_rate_gives_no_cost():
    assert cost_usd(Usage(), RATES) is None
    assert cost_usd(Usage(100, 90, 0, 5), Rates(input=3, output=15)) is None
    assert cost_usd(Usage(100, 0, 0, 0), Rates(input=3, output=15)) == pytest.approx(0.0003)


@given(st.lists(st.integers(0, 150_000), min_size=5, max_size=5), st.sampled_from(["priority", "flex"]))
def test_no_call_costs_more_than_its_worst_case(counts, tier):
    plain, read, short, long, output = counts
    rates = Rates(
        **PRICES, tiers=(Tier(200_000, 2, 1.5, 2),), fee_percent=5, premium_factors={"priority": 2, "flex": 0.5}
    )
    usage = Usage(plain + read + short + long, read, short + long, output, long, server_tool_uses=1, premiums=(tier,))
    assert cost_usd(usage, rates) <= worst_case_usd(usage.input_tokens, output, 1, rates, usage.premiums) + 1e-12


def test_break_even_hit_rates():
    assert [round(break_even_hit_rate(RATES, long=long), 3) for long in (False, True)] == [0.217, 0.526]


@pytest.mark.parametrize("name", ["claude-sonnet-4-6-made-up", "claude-opus-4-1-mini", "claude", "smol", ""])
def test_a_name_that_merely_starts_like_a_model_has_no_price(name):
    assert look_up(name) is None


@pytest.mark.parametrize("name", [MODEL, "anthropic/claude-sonnet-4.6", "claude-sonnet-4-6-20260217"])
def test_spellings_of_one_model_have_its_dated_price(name):
    rates = look_up(name, None, DAY)
    assert (rates.input, rates.cache_write_1h, rates.source, rates.date) == (3, 6, "genai-prices", "2027-01-01")
    assert look_up(name, None, date(2031, 1, 1)).date < "2031"
    assert rates.version


def test_known_misprices_are_put_right():
    assert look_up("anthropic/claude-sonnet-4.6", "openrouter.ai", DAY).cache_write_1h == 6
    gpt = look_up("gpt-5.6", None, DAY)
    assert gpt.cache_write_1h == 2.5 * gpt.input
    assert look_up("deepseek-v4-pro", None, DAY).peak_factor == 2


def test_an_alias_takes_the_baselines_prices_and_says_so():
    rates = frozen(Config(routes=gateway(prices={"fee_percent": 5.5})), sent="claude")
    assert (rates.input, rates.fee_percent) == (3, 5.5)
    assert "alias" in rates.notes[-1]


def test_another_real_model_keeps_its_own_prices():
    assert frozen(Config(prices=PRICES), sent="claude-haiku-4-5").input == 1


def test_a_route_overrides_the_config_which_overrides_the_list():
    config = Config(routes=gateway(prices={"output": 20}), prices={MODEL: {"input": 1.5}})
    rates = frozen(config)
    assert (rates.input, rates.cache_read, rates.output) == (1.5, 0.15, 20)


def test_a_dotted_model_name_needs_no_quotes(tmp_path):
    (tmp_path / "c.toml").write_text("[prices.mine-5.6]\ninput = 3\noutput = 9", encoding="utf-8")
    assert frozen(load_config(tmp_path / "c.toml"), "mine-5.6", "mine-5.6").output == 9


def test_an_unknown_model_is_not_guessed():
    assert frozen(Config(), "smol", "smol") is None
    assert frozen(Config(prices={"input": 1}), "smol", "smol") is None


def test_flat_rates_are_refused_for_several_models_but_a_flat_fee_is_not():
    wanted = {"direct": {MODEL: MODEL, "gpt-4o": "gpt-4o"}}
    with pytest.raises(CapkitError, match="2 models"):
        freeze_prices(Config(prices=PRICES), wanted)
    assert freeze_prices(Config(prices={"fee_percent": 5}), wanted)["direct"]["gpt-4o"].input == 2.5


def test_complete_prices_need_no_heavy_import():
    code = (
        "import sys, capkit.cache.expected; from capkit.config import Config; from capkit.prices import freeze_prices;"
        f"assert freeze_prices(Config(prices={PRICES}), {{'a': {{'m': 'm'}}}})['a']['m'].input == 3;"
        "assert not {'genai_prices', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("[prices]\ninput = -1", "zero or more"),
        ("[prices]\ninput = 0.000003", "per million"),
        ("[prices]\ninptu = 3", "inptu"),
        ("[traffic]\ncalls_per_day = nan", "finite"),
        ("[traffic]\nhours_per_day = 25", "at most 24"),
        ("[traffic]\nbursts = 2", "hours_per_day"),
    ],
)
def test_bad_settings_are_refused(tmp_path, text, says):
    (tmp_path / "c.toml").write_text(text, encoding="utf-8")
    with pytest.raises(CapkitError, match=says):
        load_config(tmp_path / "c.toml")


def test_the_arithmetic_agrees_with_the_publishers_on_recorded_calls(shared_data):
    checked = 0
    for line in (shared_data / "recorded" / "usage.jsonl").read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        if row["provider"] in ("anthropic", "openai") and (price := row["expected_price"]) and not row["caveat"]:
            theirs = float(price.get("total_price") or float(price["input_price"]) + float(price["output_price"]))
            rates = look_up(row["model"], f"api.{row['provider']}.com", date(2025, 11, 6))
            usage = read_usage(row["body"])
            # Where the list lacks a model's audio rate, its publisher charges the text rate, which is far too low.
            is_unknown = usage.audio_input_tokens and rates.audio_input is None
            assert cost_usd(usage, rates) == (None if is_unknown else pytest.approx(theirs)), row["id"]
            checked += 1
    assert checked > 300
