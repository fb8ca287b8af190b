"""Which prices a run was judged under, and what a change costs a month."""

from hashlib import sha256
from typing import NamedTuple

from msgspec.structs import replace

from capkit.apis.models import model_facts
from capkit.apis.usage import Usage
from capkit.config import Config
from capkit.config.sections import RATE_NAMES, Traffic
from capkit.contracts.contract import Contract
from capkit.contracts.record import SEVERAL, Record
from capkit.cost.production import read_production
from capkit.prices import Rates, cost_usd, freeze_prices

PRICING_FIELDS = ("pricing_source", "pricing_version", "pricing_checked_at", "effective_group")
UNPRICED = "none"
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
    """The runs tell what a warm and a cold call cost; production's timing tells how many there are of each."""
    traffic = config.traffic or Traffic()
    if baseline is None or baseline.totals.ratio is None or candidate.totals.ratio is None:
        return MonthlyCost(None, "It needs token counts from both a baseline and the candidate.")
    calls, cold = _calls_a_day(contract, baseline, candidate.traffic_share, traffic)
    if not calls:
        return MonthlyCost(None, "Give `calls_per_day` in the contract, or `[traffic]` in capkit.toml.")
    rates = rates_of(candidate, config) if config.prices or not candidate.rates else candidate.rates
    same_model = baseline.resolved_model == candidate.resolved_model
    rates_before = rates if same_model else baseline.rates or rates_of(baseline, config)
    # Answers vary in length by chance, so both sides are priced with the baseline's.
    output = (baseline.totals.output_tokens or 0) // max(baseline.calls, 1)
    before, after = (
        _daily_usd(baseline, rates_before, output, calls, cold),
        _daily_usd(candidate, rates, output, calls, cold),
    )
    if rates is None or before is None or after is None:
        return MonthlyCost(
            None, "It needs one model a run, with known prices: give them under `[prices]` in capkit.toml."
        )
    return MonthlyCost(
        round((after - before) * traffic.days_per_month, 2),
        f"{calls:,.0f} calls a day, {cold:,.0f} of them on a cold cache; prices from {rates.source}.",
    )


def _calls_a_day(contract: Contract, baseline: Record, share: float, traffic: Traffic) -> tuple[float, float]:
    """The workflow's calls in a day of production, and how many of them find the cache cold."""
    rule = model_facts(baseline.resolved_model or baseline.requested_model)
    long_ttl_s = baseline.reuse and baseline.reuse.long_lived and rule.long_ttl_s
    ttl_s = traffic.ttl_s or long_ttl_s or rule.ttl_s
    refresh = rule.refresh if traffic.refresh is None else traffic.refresh
    production = read_production(traffic)
    amounts = traffic.workloads or (production.arrivals.workloads if production.arrivals else {})
    if contract.workflow and contract.workflow in amounts:
        share = amounts[contract.workflow] / sum(amounts.values())
    if contract.calls_per_day:
        share = share or 1.0
        production = replace(production, calls_per_day=contract.calls_per_day / share)
    calls = (production.calls_per_day or 0) * share
    return calls, calls and calls * min(1.0, production.write_chance(contract.workflow, share, ttl_s, refresh))


def _daily_usd(record: Record, rates: Rates | None, output: int, calls: float, cold_calls: float) -> float | None:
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
    cold = cost_usd(
        Usage(tokens, 0, read + written, output, read + written if reuse and reuse.long_lived else 0), rates
    )
    return None if warm is None or cold is None else (calls - cold_calls) * warm + cold_calls * cold
