"""List prices from genai-prices, with its loose name matches refused and its known misprices put right."""

import re
from datetime import UTC, date, datetime, time
from functools import cache
from importlib.metadata import version
from statistics import mode
from typing import Any

from capkit.apis.models import model_facts, model_name, same_model
from capkit.prices.rates import Rates, Tier

_CONTEXTS = {
    "fast": {"speed": "fast", "service_tier": "fast"},
    "priority": {"service_tier": "priority"},
    "flex": {"service_tier": "flex"},
    "batch": {"processing": "batch"},
}


@cache
def look_up(model: str, host: str | None = None, day: date | None = None) -> Rates | None:
    """A model's list prices on a day (today), at this host if the library knows it and else at the model's maker."""
    from genai_prices.data_snapshot import get_snapshot  # slow to import

    snapshot = get_snapshot()
    bare = model.rpartition("/")[2]
    searches: list[tuple[str, str | None, str]] = [(name, None, f"https://{host}/") for name in (model, bare) if host]
    if re.search(r"(^|\.)(anthropic|amazon|meta)\.", bare):
        searches.append((bare, "aws", f"https://{host}/"))
    for name, provider_id, url in (*searches, (bare, None, None)):
        try:
            provider, entry = snapshot.find_provider_model(name, None, provider_id, url)
        except LookupError:
            continue
        if _is_named(name.lower(), entry):
            return _rates(provider.id, entry, day or datetime.now(UTC).date())
    return None


def _is_named(name: str, entry: Any) -> bool:
    """Whether the entry is for this very model; the library also matches any name that merely starts like one."""
    clauses, spellings = [entry.match], [entry.id]
    while clauses:
        clause = vars(clauses.pop())
        clauses += clause.get("or_", []) + clause.get("and_", [])
        spellings += [clause[kind] for kind in ("equals", "starts_with", "contains") if kind in clause]
        if clause.get("regex", "").endswith("$") and re.fullmatch(clause["regex"], name):
            return True
    return any(same_model(name, spelling) for spelling in spellings)


def _rates(provider_id: str, entry: Any, day: date) -> Rates | None:
    """The entry's prices on that day, as Rates."""
    hours = [datetime.combine(day, time(hour, 45), UTC) for hour in range(24)]
    by_hour = [_base(vars(entry.get_prices(hour)).get("input_mtok")) for hour in hours]
    input_rate = mode(by_hour)
    when = hours[by_hour.index(input_rate)]
    listed = vars(entry.get_prices(when))
    output_rate = _base(listed.get("output_mtok"))
    if not input_rate or output_rate is None:
        return None

    notes = []
    peak_factor = max(rate or 0 for rate in by_hour) / input_rate
    if len(set(by_hour)) > 1:
        notes.append("Rates vary with the hour; those that hold for most of the day are used.")
    name = model_name(entry.id)
    write, long_write = _base(listed.get("cache_write_mtok")), _base(listed.get("cache_write_1h_mtok"))
    if write is None or write < input_rate:  # a smaller figure is a storage charge on top of the input rate
        write = input_rate + (write or 0)
    if long_write is None and write > input_rate and name.startswith(("claude", "gpt")):
        long_write = input_rate * (2.0 if name.startswith("claude") else 2.5)
        notes.append("The price list has no rate for long-lived writes; the maker's multiple of input is used.")

    factors = {"us": 1.1} if provider_id == "anthropic" else {}
    for premium, context in _CONTEXTS.items():
        varied = vars(entry.get_prices(when, context))
        factor = max((_base(varied[key]) or 0) / (_base(listed[key]) or 1) for key in ("input_mtok", "output_mtok"))
        if factor != 1:
            factors[premium] = factor
    read = _base(listed.get("cache_read_mtok"))
    return Rates(
        input=input_rate,
        output=output_rate,
        cache_read=input_rate if read is None else read,
        cache_write=write,
        cache_write_1h=write if long_write is None else long_write,
        tiers=_tiers(listed),
        search_usd=(_base(listed.get("web_searches_kcount")) or 0) / 1000,
        request_usd=(_base(listed.get("requests_kcount")) or 0) / 1000,
        premium_factors=factors,
        peak_factor=peak_factor,
        max_output_tokens=model_facts(name).max_output_tokens,
        context_tokens=entry.context_window,
        priced_as=f"{provider_id}: {entry.id}",
        source="genai-prices",
        version=version("genai-prices"),
        date=day.isoformat(),
        notes=tuple(notes),
    )


def _base(price: Any) -> float | None:
    """A listed price below any long-context tier."""
    return None if price is None else float(getattr(price, "base", price))


def _tiers(listed: dict[str, Any]) -> tuple[Tier, ...]:
    """The long-context tiers as multiples, so that they still apply when the config changes the base rates."""

    def factor(key: str, start: int) -> float:
        reached = [tier.price for tier in getattr(listed.get(key), "tiers", ()) if tier.start <= start]
        return float(reached[-1]) / (_base(listed[key]) or 1) if reached else 1.0

    read_key = "cache_read_mtok" if listed.get("cache_read_mtok") is not None else "input_mtok"
    starts = sorted({tier.start for price in listed.values() for tier in getattr(price, "tiers", ())})
    return tuple(
        Tier(start, factor("input_mtok", start), factor("output_mtok", start), factor(read_key, start))
        for start in starts
    )
