"""Keep a run under its cap: reserve each call's worst case, then settle at what it cost."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

from msgspec.structs import replace

from capkit.apis.prompt import BYTES_PER_TOKEN
from capkit.apis.requests import model_of, output_limit
from capkit.apis.usage import Usage
from capkit.calls import Call
from capkit.config import Config
from capkit.errors import CapkitError
from capkit.prices import Rates, cost_usd
from capkit.replay.bounds import INFLATION, Outgoing, charge_usd, has_whole_input, is_free, worst_usd
from capkit.replay.order import Job, Overlap
from capkit.runs.load import Run
from capkit.runs.records import PriceBook

_TYPICAL_OUTPUT_TOKENS = 500
_UNKNOWN = Usage()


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


class Meter:
    """Charges each attempt. A compared route's keeps its reservation until the baseline's counts for that row come."""

    def __init__(self, run: Run, awaited_rows: set[str]) -> None:
        on_baseline = (call for call in run.calls if call.route == run.baseline and not call.error)
        self._baseline = {call.row.id: call.usage for call in on_baseline}
        self._awaited: dict[str, list[tuple[Call, Outgoing, float]]] = {row: [] for row in awaited_rows}
        self._longest_output = max((call.usage.output_tokens or 0 for call in run.calls), default=0)
        self._overrun_usd: dict[str, float] = defaultdict(float)  # the most that a route charged above a worst case

    def reservation_usd(self, job: Job, sent: Outgoing) -> float:
        """What to set aside for one attempt."""
        baseline_tokens = self._baseline.get(job.row.id, _UNKNOWN).input_tokens or 0
        return worst_usd(sent, INFLATION * baseline_tokens) + self._overrun_usd[job.route]

    def charge_usd(self, call: Call, text: str, sent: Outgoing, reserved_usd: float) -> float:
        """What this attempt adds to the spend, with any correction that it brings to earlier ones."""
        row, usd = call.row.id, 0.0
        if not (call.error and is_free(call, text, sent.is_baseline)):
            self._longest_output = max(self._longest_output, call.usage.output_tokens or 0)
            usd = self._charge_usd(call, sent)
            self._overrun_usd[call.route] += max(0.0, usd - reserved_usd)
        if not sent.is_baseline and usd and row in self._awaited:
            self._awaited[row].append((call, sent, usd := max(usd, reserved_usd)))
        elif sent.is_baseline and call.status != 429:
            if not call.error:
                is_whole = has_whole_input(call, sent)
                self._baseline[row] = call.usage if is_whole else replace(call.usage, input_tokens=None)
            usd += self.corrections_usd([row])
        return usd

    def corrections_usd(self, rows: list[str] | None = None) -> float:
        """Stop waiting for the baseline's answers to these rows, or to all, and return how that changes the spend."""
        waiting = [one for row in rows or list(self._awaited) for one in self._awaited.pop(row, ())]
        return sum(self._charge_usd(call, sent) - held_usd for call, sent, held_usd in waiting)

    def _charge_usd(self, call: Call, sent: Outgoing) -> float:
        baseline = _UNKNOWN if sent.is_baseline and not call.error else self._baseline.get(call.row.id, _UNKNOWN)
        return charge_usd(call, sent, baseline, self._longest_output)


def require_prices(prices: PriceBook, paid_routes: list[str]) -> None:
    """Refuse a route on which no call could be sent. Beside models with a price, one without is only held back."""
    for route in paid_routes:
        if prices[route] and not any(prices[route].values()):
            model = next(iter(prices[route]))
            table = f'[prices."{model}"]' if model else "[prices]"
            raise CapkitError(
                f"No price is known for {f'`{model}`' if model else 'rows with no model'} on route `{route}`, so "
                f"the cap could not hold and nothing was sent. Add {table} with `input` and `output` in USD per "
                "million tokens to the config. Zero is fine for a local model."
            )


def expected_usd(jobs: list[Job], prompts: dict[str, Overlap], prices: PriceBook, config: Config) -> list[float]:
    """A rough forecast: the spend if every shared prefix is read from the cache, and if none is."""
    groups: dict[int, tuple[Rates, list[Job]]] = {}
    for job in jobs:
        route = config.routes[job.route].serving(named := model_of(job.row.request))
        model = route and route.model_for(model_of(job.row.request_for(job.route)) or named)
        if rates := prices[job.route].get(model or ""):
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
