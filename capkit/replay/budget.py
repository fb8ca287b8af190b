"""Keep a run under its cap: reserve each call's worst case, then settle at what it cost."""

import asyncio
from collections.abc import Callable
from statistics import fmean

from capkit.apis.requests import Body, answers_asked, has_unsized_input, output_limit, server_tool_uses
from capkit.apis.usage import Usage
from capkit.errors import CapkitError
from capkit.prices import Rates, cost_usd, worst_case_usd
from capkit.replay.order import Job, Prompt
from capkit.runs.records import Call, PriceBook

_ADDED_TOKENS = 2_000  # room for a provider's tool preamble and a gateway's own prompt
_LARGEST_CONTEXT_TOKENS = 1_000_000
_LARGEST_OUTPUT_TOKENS = 400_000
_BYTES_PER_TOKEN = 4
_TYPICAL_OUTPUT_TOKENS = 500
_TIMED_OUT_UPSTREAM = (504, 524)  # the provider may have finished, and billed, after the gateway gave up


def worst_usd(body: Body, size_bytes: int, rates: Rates | None) -> float:
    """The most that one attempt can cost. No tokenizer makes more tokens than there are bytes."""
    if rates is None:
        return 0.0
    input_tokens = size_bytes + _ADDED_TOKENS
    if has_unsized_input(body):
        input_tokens = rates.context_tokens or max(input_tokens, _LARGEST_CONTEXT_TOKENS)
    output_tokens = output_limit(body)
    if output_tokens is None:
        output_tokens = rates.max_output_tokens or min(rates.context_tokens or 10**9, _LARGEST_OUTPUT_TOKENS)
    return worst_case_usd(input_tokens, output_tokens * answers_asked(body), server_tool_uses(body), rates, body)


def charge_usd(call: Call, rates: Rates | None, reserved_usd: float) -> float:
    """What to count for a finished attempt. Where its cost is unknown, that is its worst case."""
    if call.error == "connection_failed":
        return 0.0
    if call.error and call.error.startswith("http_") and call.status not in _TIMED_OUT_UPSTREAM:
        return 0.0
    if call.error == "error_in_body" and call.usage.input_tokens is None:
        return 0.0
    cost = None if call.error else cost_usd(call.usage, rates)
    return reserved_usd if cost is None else max(cost, call.usage.reported_cost_usd or 0.0)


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


def expected_usd(jobs: list[Job], prompts: dict[str, Prompt], rates_of: Callable[[Job], Rates | None]) -> list[float]:
    """A rough forecast: the spend if every shared prefix is read from the cache, and if none is."""
    groups: dict[int, tuple[Rates, list[Job]]] = {}
    for job in jobs:
        if rates := rates_of(job):
            groups.setdefault(id(rates), (rates, []))[1].append(job)
    totals = [0.0, 0.0]
    for rates, group in groups.values():
        tokens = round(fmean(prompts[job.row.id].size_bytes for job in group) / _BYTES_PER_TOKEN)
        shared = round(fmean(prompts[job.row.id].shared_bytes for job in group) / _BYTES_PER_TOKEN)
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
