"""Which prices a run was judged under, and what a change costs a month."""

from hashlib import sha256
from typing import NamedTuple

from msgspec.structs import replace

from capkit.apis.api import LONG_TTL_S
from capkit.apis.models import Model, model_facts
from capkit.apis.usage import Usage
from capkit.config import Config
from capkit.config.sections import RATE_NAMES, Traffic
from capkit.contracts.contract import Contract
from capkit.contracts.markers import find_losses, is_long, is_shortened, lifetime_shares
from capkit.contracts.record import SEVERAL, Record
from capkit.cost.production import Production, read_production
from capkit.prices import Rates, cost_usd, freeze_prices

Lifetimes = dict[float, float]  # the share of the cached prefix that lives for each number of seconds

PRICING_FIELDS = ("pricing_source", "pricing_version", "pricing_checked_at", "effective_group")
UNPRICED = "none"
_NO_PRICES = "It needs one model a run, with known prices: give them under `[prices]` in capkit.toml."
_OWN_SOURCES = (None, UNPRICED, "config", "genai-prices", "config and genai-prices")


class MonthlyCost(NamedTuple):
    """How much more the candidate costs than the baseline, and on what assumptions or why it is unknown."""

    usd: float | None
    basis: str


def rates_of(record: Record, config: Config) -> Rates | None:
    """The prices of the model that answered, or else of the one asked for; None for a run with several."""
    for model in (record.resolved_model, record.requested_model):
        if model and SEVERAL in model:
            return None
        if model and (rates := freeze_prices(config, {"": {model: model}})[""][model]):
            return rates
    return None


def pin_pricing(contract: Contract, record: Record) -> Record:
    """Add the evidence of the prices that capkit read. It fetches no price list, so another source's is copied."""
    copied = {"effective_group": contract.effective_group} if contract.effective_group else {}
    if contract.pricing_source not in _OWN_SOURCES or (contract.pricing_version and not contract.pricing_source):
        copied |= {name: value for name in PRICING_FIELDS if (value := getattr(contract, name))}
    elif rates := record.rates:
        # Hash the rates themselves: a dated price changes without a release, and most releases change no price.
        amounts = [getattr(rates, name) for name in (*RATE_NAMES, "fee_percent")]
        version = sha256(repr([amount and round(float(amount), 9) for amount in amounts]).encode()).hexdigest()[:32]
        checked_at = rates.date or record.checked_at
        record = replace(record, pricing_source=rates.source, pricing_version=version, pricing_checked_at=checked_at)
    else:
        record = replace(
            record, pricing_source=UNPRICED, pricing_version=UNPRICED, pricing_checked_at=record.checked_at
        )
    return replace(record, copied_from_contract=list(copied), **copied)


def monthly_cost(contract: Contract, baseline: Record | None, candidate: Record, config: Config) -> MonthlyCost:
    """The runs tell what a warm and a cold call cost; timing and each run's lifetimes tell how many are cold."""
    # The cost model plays a trace with NumPy. A record holds no trace and a check must start without NumPy, so this
    # takes only that model's two plain parts: `Production.write_chance` for the cache, and `cost_usd` for the price.
    traffic = config.traffic or Traffic()
    if baseline is None or baseline.totals.ratio is None or candidate.totals.ratio is None:
        return MonthlyCost(None, "It needs token counts from both a baseline and the candidate.")
    production, share = _production(contract, candidate.traffic_share, traffic)
    if not (calls := (production.calls_per_day or 0) * share):
        return MonthlyCost(None, "Give `calls_per_day` in the contract, or `[traffic]` in capkit.toml.")
    rule = model_facts(baseline.resolved_model or baseline.requested_model)
    if (lifetimes := _lifetimes(baseline, candidate, rule)) is None:
        return MonthlyCost(None, "It needs one known lifetime for all the calls of a run, or no change in them.")
    rates = rates_of(candidate, config) if config.prices or not candidate.rates else candidate.rates
    same_model = baseline.resolved_model == candidate.resolved_model
    rates_before = rates if same_model else baseline.rates or rates_of(baseline, config)
    # Answers vary in length by chance, so both sides are priced with the baseline's.
    output = (baseline.totals.output_tokens or 0) // max(baseline.calls, 1)
    refresh = rule.refresh if traffic.refresh is None else traffic.refresh
    daily_usd, cold_calls = [0.0, 0.0], [0.0, 0.0]
    for side, (record, prices) in enumerate([(baseline, rates_before), (candidate, rates)]):
        for ttl_s, part in lifetimes[side].items():
            long_lived = ttl_s > rule.ttl_s and ttl_s >= LONG_TTL_S
            lives_s = traffic.ttl_s if traffic.ttl_s and ttl_s == rule.ttl_s else ttl_s
            cold = calls * min(1.0, production.write_chance(contract.workflow, share, lives_s, refresh))
            if (amount := _daily_usd(record, prices, output, calls, cold, long_lived)) is None:
                return MonthlyCost(None, _NO_PRICES)
            daily_usd[side] += part * amount
            cold_calls[side] = max(cold_calls[side], cold)
    gap_usd = round((daily_usd[1] - daily_usd[0]) * traffic.days_per_month, 2)
    if gap_usd <= 0 and _caches_less(baseline, candidate, lifetimes, gap_usd):
        return MonthlyCost(
            None,
            "Caching less, or for less long, costs money at pauses and new conversations, which these runs and this "
            "traffic do not show. Real arrival times go under `[traffic] log` in capkit.toml.",
        )
    before, now = (f"{cold:,.0f}" for cold in cold_calls)
    against = "" if before == now else f" against the baseline's {before}"
    basis = f"{calls:,.0f} calls a day, {now} of them on a cold cache{against}"
    return MonthlyCost(gap_usd, f"{basis}; prices from {rates and rates.source}.")


def _production(contract: Contract, share: float, traffic: Traffic) -> tuple[Production, float]:
    """Production's traffic, and the workflow's share of its calls."""
    production = read_production(traffic)
    amounts = traffic.workloads or (production.arrivals.workloads if production.arrivals else {})
    if contract.workflow and contract.workflow in amounts:
        share = amounts[contract.workflow] / sum(amounts.values())
    if contract.calls_per_day:
        share = share or 1.0
        production = replace(production, calls_per_day=contract.calls_per_day / share)
    return production, share


def _lifetimes(baseline: Record, candidate: Record, rule: Model) -> tuple[Lifetimes, Lifetimes] | None:
    """Each run's lifetimes. None where they may have changed in a way that the closed form cannot price."""
    before, now = _call_lifetimes(baseline, rule), _call_lifetimes(candidate, rule)
    if not now and candidate.markings is None and candidate.reuse and baseline.reuse and baseline.reuse.long_lived:
        return None  # It shows no long write, but may only have begun with a warm cache.
    # A run that shows no lifetime is taken to have the other's.
    before = before or now or [{rule.ttl_s: 1.0}]
    now = now or before
    kinds = [{frozenset(kind) for kind in side} for side in (before, now)]
    if len(kinds[0]) == len(kinds[1]) == 1:
        return before[0], now[0]
    unchanged = kinds[0] == kinds[1] and not any(map(is_shortened, find_losses(baseline, candidate)))
    return (before[0], before[0]) if unchanged else None


def _call_lifetimes(record: Record, rule: Model) -> list[Lifetimes]:
    """The lifetimes that a run's calls got, most common first: by their markers, unless usage says otherwise."""
    markings = sorted(record.markings or (), key=lambda marking: -marking.calls)
    if record.reuse and record.reuse.short_lived:
        return [{rule.ttl_s: 1.0}]
    asks_long = any(is_long(marker) for marking in markings for marker in marking.markers)
    if record.reuse and record.reuse.long_lived and not asks_long:
        return [{rule.long_ttl_s or LONG_TTL_S: 1.0}]
    return [shares for marking in markings if (shares := lifetime_shares(marking, rule.ttl_s))]


def _caches_less(baseline: Record, candidate: Record, lifetimes: tuple[Lifetimes, Lifetimes], gap_usd: float) -> bool:
    """Whether the candidate gave up some caching, so that its cheaper writes must not be shown as a saving."""
    then, now = baseline.reuse, candidate.reuse
    shorter_turns = then and now and then.warm_long_written_tokens and not now.warm_long_written_tokens and gap_usd < 0
    return bool(shorter_turns or max(lifetimes[1]) < max(lifetimes[0]) or any(find_losses(baseline, candidate)))


def _daily_usd(
    record: Record, rates: Rates | None, output: int, calls: float, cold_calls: float, long_lived: bool
) -> float | None:
    totals, reuse = record.totals, record.reuse
    count, sums = max(record.calls, 1), (totals.input_tokens or 0, totals.cached_input_tokens or 0, 0, 0)
    if reuse:
        count = max(reuse.warm_calls, 1)
        sums = (
            reuse.warm_input_tokens,
            reuse.warm_cached_tokens,
            reuse.warm_written_tokens,
            reuse.warm_long_written_tokens,
        )
    tokens, read, written, long = (round(total / count) for total in sums)
    warm = cost_usd(Usage(tokens, read, written, output, long), rates)
    cold = cost_usd(Usage(tokens, 0, read + written, output, read + written if long_lived else 0), rates)
    return None if warm is None or cold is None else (calls - cold_calls) * warm + cold_calls * cold
