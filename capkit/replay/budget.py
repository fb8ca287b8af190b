"""Keep a run under its cap: reserve each call's worst case, then settle at what it cost."""

import asyncio
from collections.abc import Callable
from statistics import fmean
from string import ascii_lowercase

import orjson
from msgspec.structs import replace

from capkit.apis.prompt import BYTES_PER_TOKEN
from capkit.apis.requests import answers_asked, asks_for_long_cache, most_input_tokens, output_limit, server_tool_uses
from capkit.apis.usage import Usage
from capkit.apis.values import Body
from capkit.calls import Call
from capkit.errors import CapkitError
from capkit.prices import Rates, cost_usd, worst_case_usd
from capkit.replay.order import Job, Overlap
from capkit.runs.records import PriceBook

_ADDED_TOKENS = 1_000  # room for a provider's tool preamble and a gateway's own prompt
_LARGEST_CONTEXT_TOKENS = 1_000_000
_LARGEST_OUTPUT_TOKENS = 400_000
_UNSEEN_TOKENS, _UNSEEN_TOKENS_PER_S = 1_000, 500  # room for reasoning that an answer does not show
_HIGHEST_SHORT_WRITE = 1.25  # times the input rate
_TYPICAL_OUTPUT_TOKENS = 500
_TIMED_OUT_UPSTREAM = (504, 524)  # the provider may have finished, and billed, after the gateway gave up


def worst_usd(
    body: Body, data: bytes, rates: Rates | None, input_tokens: int | None = None, output_tokens: int | None = None
) -> float:
    """The most that one attempt to send `body`, serialised as `data`, can cost, given the counts that are known."""
    if rates is None:
        return 0.0
    if not input_tokens:
        context_tokens = rates.context_tokens or _LARGEST_CONTEXT_TOKENS
        text_tokens = _most_text_tokens(data)
        most = most_input_tokens(body, text_tokens)
        # Text alone may outgrow the listed context, which a beta header can widen.
        input_tokens = min(most or context_tokens, max(context_tokens, text_tokens)) + _ADDED_TOKENS
    output_tokens = output_tokens or _most_output_tokens(body, rates)
    if not asks_for_long_cache(body):
        rates = replace(rates, cache_write_1h=rates.cache_write or rates.input * _HIGHEST_SHORT_WRITE)
    return worst_case_usd(input_tokens, output_tokens, server_tool_uses(body), rates, body)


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


def charge_usd(call: Call, body: Body, data: bytes, rates: Rates | None) -> float:
    """What to count for a finished attempt. A count that is missing, or zero, is taken at its bound."""
    usage, error = call.usage, call.error or ""
    turned_away = error.startswith("http_") and call.status not in _TIMED_OUT_UPSTREAM
    unserved = error == "connection_failed" or (error == "error_in_body" and not usage.input_tokens)
    if rates is None or turned_away or unserved:
        return 0.0
    output_tokens = None if error else usage.output_tokens
    cost = cost_usd(usage, rates) if usage.input_tokens and output_tokens else None
    if cost is None:
        if not (error or output_tokens) and output_limit(body) is None:
            # The model's maximum would use up any cap in a few calls, and a whole answer says more than that.
            unseen = (_UNSEEN_TOKENS + _UNSEEN_TOKENS_PER_S * (call.total_s or 0)) * answers_asked(body)
            output_tokens = min(len(orjson.dumps(call.body)) + round(unseen), _most_output_tokens(body, rates))
        cost = worst_usd(body, data, rates, usage.input_tokens, output_tokens)
    return max(cost, usage.reported_cost_usd or 0.0)


def require_prices(prices: PriceBook, paid_routes: list[str]) -> None:
    """Refuse to spend blind."""
    for route in paid_routes:
        for model, rates in prices[route].items():
            if rates is None:
                table = f'[prices."{model}"]' if model else "[prices]"
                raise CapkitError(
                    f"No price is known for {f'`{model}`' if model else 'rows with no model'} on route `{route}`, so "
                    f"the cap could not hold and nothing was sent. Add {table} with `input` and `output` in USD per "
                    "million tokens to the config. Zero is fine for a local model."
                )


def expected_usd(jobs: list[Job], prompts: dict[str, Overlap], rates_of: Callable[[Job], Rates | None]) -> list[float]:
    """A rough forecast: the spend if every shared prefix is read from the cache, and if none is."""
    groups: dict[int, tuple[Rates, list[Job]]] = {}
    for job in jobs:
        if rates := rates_of(job):
            groups.setdefault(id(rates), (rates, []))[1].append(job)
    totals = [0.0, 0.0]
    for rates, group in groups.values():
        tokens = round(fmean(prompts[job.row.id].size_bytes for job in group) / BYTES_PER_TOKEN)
        shared = round(fmean(prompts[job.row.id].shared_bytes for job in group) / BYTES_PER_TOKEN)
        limits = (output_limit(job.row.request) or _TYPICAL_OUTPUT_TOKENS for job in group)
        output = round(fmean(min(limit, _TYPICAL_OUTPUT_TOKENS) for limit in limits))
        for index, read in enumerate([0 if rates.cache_read is None else shared, 0]):
            totals[index] += len(group) * (cost_usd(Usage(tokens, read, 0, output), rates) or 0.0)
    return totals


class Budget:
    """Money spent, and money set aside for calls in flight."""

    def __init__(self, cap_usd: float, spent_usd: float, write_down: Callable[[float], None]) -> None:
        self.cap_usd, self.spent_usd = cap_usd, spent_usd
        self._write_down = write_down
        self._reserved_usd, self._in_flight = 0.0, 0
        self._queue, self._settled = asyncio.Lock(), asyncio.Event()

    async def reserve(self, usd: float) -> bool:
        """Wait until `usd` fits under the cap, first come first served. False if it never will."""
        if not usd:
            return True
        async with self._queue:
            while self.spent_usd + self._reserved_usd + usd > self.cap_usd:
                if not self._in_flight:
                    return False
                self._settled.clear()
                await self._settled.wait()
            # Written first, so that a call cut off by a crash still counts when the run resumes.
            self._write_down(usd)
            self._reserved_usd += usd
            self._in_flight += 1
        return True

    def settle(self, reserved_usd: float, charged_usd: float) -> None:
        """Replace a reservation by the charge."""
        if reserved_usd:
            self._reserved_usd -= reserved_usd
            self._in_flight -= 1
            self._settled.set()
        self.spent_usd += charged_usd
        if charged_usd != reserved_usd:
            self._write_down(charged_usd - reserved_usd)
