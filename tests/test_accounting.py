"""What a replay finds about the token counts and the charges that a route reports."""

import pytest
from simulated import gateways
from simulated.answers import answer, chat_usage
from simulated.gateways import adds_instructions, charges, in_chat, only_if, prompt_tokens, reports
from simulated.provider import CLAUDE
from simulated.requests import as_rows, rows, text
from summaries import codes, findings, gap, gap_range, replay

INCONSISTENT = {("usage_inconsistent", "loss")}
INFLATED = {("prompt_inflated", "loss")}
CHAT = {"gateway": {"api": "chat"}}


def plain_rows(streamed=()):
    """Unrelated prompts of many sizes, with no marker."""
    return as_rows(
        {
            "model": CLAUDE,
            "max_tokens": 999,
            "stream": number in streamed,
            "messages": [{"role": "user", "content": text(size, f"Text {number}: ")}],
        }
        for number, size in enumerate([30, 200, 900, 2500, 6000, 14_000] * 2)
    )


def counts_input_as(billed):
    return reports(lambda usage: usage | {"input_tokens": int(billed(usage["input_tokens"]))})


@pytest.mark.parametrize(
    ("miscount", "routes"),
    [
        (lambda usage: usage | {"input_tokens": prompt_tokens(usage)}, None),
        (lambda usage: {name: 2 * count for name, count in usage.items() if name != "cache_creation"}, None),
        (lambda usage: chat_usage(usage["input_tokens"], usage["cache_read_input_tokens"]), CHAT),
    ],
    ids=["cached tokens twice", "events summed", "cached exceeds prompt"],
)
def test_a_miscount_is_a_loss_of_usage_and_not_of_money(miscount, routes):
    summary = replay(rows(), reports(miscount), routes=routes)
    assert codes(summary) == INCONSISTENT
    assert gap(summary) == pytest.approx(0, abs=5)


@pytest.mark.parametrize(("inclusive", "expected"), [(True, set()), (False, {("usage_inconsistent", "review")})])
def test_either_convention_correctly_applied_is_no_loss(inclusive, expected):
    summary = replay(rows(), reports(lambda usage: in_chat(usage, inclusive)), routes=CHAT)
    assert (codes(summary), gap(summary)) == (expected, 0)


def test_zeroed_counters_beside_an_uncached_count_are_neither_a_saving_nor_a_miss():
    def zeroed(usage):
        return gateways.with_zero_counters(usage) | {"input_tokens": usage["input_tokens"]}

    summary = replay(rows(), reports(zeroed))
    assert codes(summary) == INCONSISTENT | {("cache_unreported", "review")}
    assert gap_range(summary)[0] == 0


@pytest.mark.parametrize(
    "gateway", [reports(lambda usage: {}), counts_input_as(lambda size: size * 0.85)], ids=["absent", "estimated"]
)
def test_usage_lost_in_streams(gateway):
    summary = replay(plain_rows(streamed=range(1, 12, 2)), only_if(lambda body: body.get("stream"), gateway))
    [finding] = findings(summary)
    assert (codes(summary), finding["stream"], finding["count"]) == (INCONSISTENT, True, 6)


def test_a_chat_stream_that_never_asked_for_usage_owes_none():
    sample = [row | {"api": "chat"} for row in plain_rows(streamed=range(12))]
    assert not codes(replay(sample, reports(in_chat), direct=reports(in_chat), api="chat"))


@pytest.mark.parametrize(
    ("counted", "said", "expected"), [(1, 50, INCONSISTENT), (100, 50, INCONSISTENT), (150, 150, set())]
)
def test_output_is_judged_against_the_length_of_the_answer(counted, said, expected):
    def gateway(request, provider):
        return answer(CLAUDE, provider(request)["usage"] | {"output_tokens": counted}, text(said))

    assert codes(replay(plain_rows(), gateway)) == expected


@pytest.mark.parametrize(
    ("gateway", "expected"),
    [
        (adds_instructions(200), INFLATED),
        (counts_input_as(lambda size: size * 1.02 + 200), INFLATED),
        (adds_instructions(30), INFLATED),
        (adds_instructions(18), set()),
        (counts_input_as(lambda size: size * 1.15), set()),
    ],
    ids=["added text", "added text and another tokenizer", "a sentence", "template", "tokenizer"],
)
def test_a_constant_surplus_is_added_prompt(gateway, expected):
    assert codes(replay(plain_rows(), gateway)) == expected


@pytest.mark.parametrize(("sample", "usd"), [(plain_rows(), 72), (rows(), 7.22)], ids=["uncached", "cached"])
def test_added_prompt_is_priced_at_the_rate_that_it_pays(sample, usd):
    summary = replay(sample, adds_instructions(200))
    [finding] = findings(summary)
    assert (finding["monthly_usd"], gap(summary)) == pytest.approx((usd, usd), rel=0.01)


def test_results_of_server_tools_are_not_added_prompt():
    def searched(usage):
        return usage | {"input_tokens": usage["input_tokens"] + 3000, "server_tool_use": {"web_search_requests": 1}}

    assert not codes(replay(plain_rows(), reports(searched)))


@pytest.mark.parametrize(
    ("gateway", "expected"),
    [
        (charges(cache_read=0.9), {("cost_mispriced", "review")}),
        (charges(factor=1.055), {("price_differs", "review")}),
        (charges(factor=0.8), {("price_differs", "info")}),
        (charges(digits=4), set()),
    ],
    ids=["an unknown rate", "a fee", "a discount", "rounding"],
)
def test_reported_cost_against_ours(gateway, expected):
    assert codes(replay(rows(), gateway)) == expected


def test_reads_charged_as_input_are_a_priced_loss():
    summary = replay(rows(), charges(cache_read=3))
    assert codes(summary) == {("cost_mispriced", "loss")}
    assert findings(summary)[0]["monthly_usd"] == pytest.approx(30 * 3999 * 0.081, rel=0.001)
    assert gap_range(summary) == pytest.approx([0, 30 * 3999 * 0.081], rel=0.001)
