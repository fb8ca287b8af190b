"""The most that one attempt can cost: before it is sent, and given what its answer says."""

import re
from math import isnan
from string import ascii_lowercase
from typing import NamedTuple

import orjson
from msgspec.structs import replace

from capkit.apis import APIS, LIVE_APIS, response_api
from capkit.apis.api import MARKERS
from capkit.apis.models import is_other_model
from capkit.apis.requests import (
    answers_asked,
    asks_for_long_cache,
    features,
    media_asked,
    most_input_tokens,
    output_limit,
    server_tool_uses,
)
from capkit.apis.usage import Usage, premiums
from capkit.apis.values import Body
from capkit.calls import Call
from capkit.prices import Rates, cost_usd, worst_case_usd
from capkit.prices.lookup import look_up

_ADDED_TOKENS = 1_000  # room for a provider's tool preamble and a gateway's own prompt
_LARGEST_CONTEXT_TOKENS = 1_000_000
_LARGEST_OUTPUT_TOKENS = 400_000
_UNSEEN_TOKENS, _UNSEEN_TOKENS_PER_S = 1_000, 500  # room for reasoning that an answer does not show
_HIGHEST_SHORT_WRITE = 1.25  # times the input rate
INFLATION = 2  # how many times the baseline's count a gateway may make of a prompt without saying so
_LEAST_SHARE = 0.8  # of the baseline's count, that another API's wrapping or another tokenizer may come to
_MOST_BYTES_PER_TOKEN = 8  # of text; recorded prose comes to 6.4 at most
_OPAQUE = re.compile(rb"[\w+/=-]{200,}")  # base64 and signatures, which take far fewer tokens than text
# No model ran. Any other failure may follow one that did, as when a gateway times out or a guardrail blocks the answer.
_FREE_STATUSES = frozenset({*range(300, 400), 401, 402, 404, 405, 407, 413, 429, 529})
_REFUSALS = (400, 403, 422)
_BLOCKED = re.compile(r"guardrail|blocked|filter|policy", re.IGNORECASE)
_CUT_OFF = (None, 200, 408, 499, 504, 524)  # statuses with which the model may have gone on after the call ended


class Outgoing(NamedTuple):
    """A body as it goes to one route, with the rates that apply."""

    body: Body  # with all that bears on its cost but its size
    data: bytes
    rates: Rates | None
    is_baseline: bool
    headers: dict[str, str]  # those that the row recorded


def unpriced(sent: Outgoing) -> str | None:
    """What the request needs under `[prices]` and its model lacks, if anything."""
    body, rates = sent.body, sent.rates
    if rates is None:
        return "`input` and `output`"
    tiers = [f"tier_factors.{name}" for name in premiums(body) if isnan(rates.factor(name))]
    media = media_asked(body)
    return next((f"`{key}`" for key in tiers + sorted(kind for kind in media if getattr(rates, kind) is None)), None)


def worst_usd(sent: Outgoing, known_tokens: int = 0, output_tokens: int | None = None) -> float:
    """The most that one attempt can cost. `known_tokens` is an input count that it may reach despite its size."""
    body, data, rates, *_ = sent
    if rates is None:
        return 0.0
    context_tokens = rates.context_tokens or _LARGEST_CONTEXT_TOKENS
    text_tokens = _most_text_tokens(data)
    # Text alone may outgrow the listed context, which a beta header can widen.
    input_tokens = min(most_input_tokens(body, text_tokens) or context_tokens, max(context_tokens, text_tokens))
    output_tokens = output_tokens or _most_output_tokens(body, rates)
    input_tokens = max(input_tokens + _ADDED_TOKENS, known_tokens)
    return worst_case_usd(input_tokens, output_tokens, server_tool_uses(body), _reachable(sent, rates), premiums(body))


def _reachable(sent: Outgoing, rates: Rates) -> Rates:
    """The rates without those that the request cannot incur."""
    if rates.audio_input and "audio_input" not in media_asked(sent.body):
        rates = replace(rates, audio_input=None)
    if asks_for_long_cache(sent.body):
        return rates
    return replace(rates, cache_write_1h=rates.cache_write or rates.input * _HIGHEST_SHORT_WRITE)


def _most_text_tokens(data: bytes) -> int:
    """One token a byte, which no tokenizer exceeds, but down to half that for words, which take about a quarter."""
    step = max(len(data) // 64, 64)  # 64 short stretches tell the share of words well enough
    some = b"".join(data[start : start + 64] for start in range(0, len(data), step))
    letters = len(some) - len(some.translate(None, ascii_lowercase.encode()))
    return len(data) - min(3 * some.count(b" "), 3 * letters // 5) * len(data) // len(some)


def _most_output_tokens(body: Body, rates: Rates) -> int:
    limit = output_limit(body)
    if limit is None:
        limit = rates.max_output_tokens or min(rates.context_tokens or _LARGEST_OUTPUT_TOKENS, _LARGEST_OUTPUT_TOKENS)
    return limit * answers_asked(body)


def is_free(call: Call, text: str, is_baseline: bool) -> bool:
    """Whether a failed attempt is known not to have been billed. A gateway refuses a blocked answer like a request."""
    if call.status in _REFUSALS:
        return is_baseline and not _BLOCKED.search(text[:4000])
    return call.error == "connection_failed" or call.status in _FREE_STATUSES


def charge_usd(call: Call, sent: Outgoing, baseline: Usage, longest_output: int) -> float:
    """What to count for an attempt that may have been billed. A count that cannot be trusted is taken at its bound.

    `baseline` is the baseline's usage for the same row, as far as known, and `longest_output` the most seen in the run.
    """
    usage, rates = call.usage, _rates_served(call, sent.rates)
    if rates is None:
        return 0.0
    sent, baseline_tokens = sent._replace(rates=rates), baseline.input_tokens or 0
    output_tokens = _counted_output(call, sent.body, baseline) or _output_bound(call, sent.body, rates, longest_output)
    input_tokens = max(usage.input_tokens or 0, baseline_tokens)
    if call.error or not has_whole_input(call, sent, baseline_tokens):
        cost = worst_usd(sent, max(input_tokens, INFLATION * baseline_tokens), output_tokens)
    else:
        filled = _with_gaps_filled(replace(usage, output_tokens=output_tokens), sent, rates, input_tokens)
        # Only the provider is believed if it says that it served a cheaper tier than was asked for.
        tiers = {usage.premiums} if sent.is_baseline else {usage.premiums, premiums(sent.body)}
        cost = max(
            cost_usd(replace(filled, premiums=tier), rates)
            or worst_case_usd(input_tokens, output_tokens, usage.server_tool_uses, _reachable(sent, rates), tier)
            for tier in tiers
        )
    # A gateway's own earlier attempts are failed attempts too.
    earlier_usd = call.route_retries * worst_usd(sent, output_tokens=output_tokens) if call.route_retries else 0.0
    return max(cost, usage.reported_cost_usd or 0.0) + earlier_usd


def has_whole_input(call: Call, sent: Outgoing, baseline_tokens: int = 0) -> bool:
    """Whether the input count can be taken for the whole prompt. A route may leave out the cached part unannounced."""
    usage, data = call.usage, sent.data
    counters = (usage.cache_read_tokens, usage.cache_write_tokens)
    if not usage.input_tokens or (None in counters and LIVE_APIS[call.api].counts_cache_apart and _is_marked(data)):
        return False
    if any(counters):
        return True
    if baseline_tokens:
        return usage.input_tokens >= _LEAST_SHARE * baseline_tokens
    most_bytes = _MOST_BYTES_PER_TOKEN * usage.input_tokens + _ADDED_TOKENS
    is_plausible = len(data) <= most_bytes or len(_OPAQUE.sub(b"", data)) <= most_bytes
    return is_plausible and (sent.is_baseline or not _is_marked(data))


def _is_marked(data: bytes) -> bool:
    return any(f'"{marker}"'.encode() in data for marker in MARKERS)


def _with_gaps_filled(usage: Usage, sent: Outgoing, rates: Rates, input_tokens: int) -> Usage:
    """The most expensive reading of what the counters leave open."""
    read, written = usage.cache_read_tokens or 0, usage.cache_write_tokens
    if written is None or not (read or written or sent.is_baseline):
        written = input_tokens - read - usage.audio_input_tokens if (rates.cache_write or 0) > rates.input else 0
    else:
        written += input_tokens - (usage.input_tokens or 0)
    long = usage.long_write_tokens
    if long is None and written and asks_for_long_cache(sent.body):
        long = written
    media = {f"{kind}_tokens" for kind in media_asked(sent.body)} if rates.audio_input or rates.image_output else ()
    totals = {
        name: input_tokens if "input" in name else usage.output_tokens for name in media if not getattr(usage, name)
    }
    return replace(usage, input_tokens=input_tokens, cache_write_tokens=written, long_write_tokens=long, **totals)


def _counted_output(call: Call, body: Body, baseline: Usage) -> int | None:
    """The output count, unless the call failed, or the answer's text or the baseline's reasoning cannot fit in it."""
    if call.error or not call.usage.output_tokens or not call.body:
        return None
    is_short = not call.usage.reasoning_tokens and INFLATION * call.usage.output_tokens < (baseline.output_tokens or 0)
    if is_short and (baseline.reasoning_tokens or "thinking" in features(body)):
        return None
    texts = APIS[response_api(call.body) or call.api].read_answer(call.body).texts
    size = sum(len(text) for text in texts if isinstance(text, str))
    return (
        call.usage.output_tokens if size <= _MOST_BYTES_PER_TOKEN * call.usage.output_tokens + _ADDED_TOKENS else None
    )


def _output_bound(call: Call, body: Body, rates: Rates, longest_output: int) -> int:
    """The limit would use up any cap in a few failures, so the time taken and the run's answers bound it too."""
    most = _most_output_tokens(body, rates)
    if (call.error and call.status in _CUT_OFF) or (output_limit(body) is not None and not longest_output):
        return most
    unseen = max(_UNSEEN_TOKENS, INFLATION * longest_output) + _UNSEEN_TOKENS_PER_S * (call.total_s or 0)
    return min(len(orjson.dumps(call.body)) + round(unseen * answers_asked(body)), most)


def _rates_served(call: Call, rates: Rates | None) -> Rates | None:
    """The list prices of a more expensive model, if the route says that one answered."""
    served = call.answered_by
    if not (rates and rates.input and served and served != call.model and is_other_model(call.model or "", served)):
        return rates
    other = look_up(served)
    return replace(other, fee_percent=rates.fee_percent) if other and other.output > rates.output else rates
