"""Settle each route's prices before a run: the list prices of genai-prices, then `[prices]`, then the route's own."""

import re
from collections.abc import Mapping
from datetime import UTC, date, datetime, time
from functools import cache
from importlib.metadata import version
from statistics import mode
from typing import Any

from msgspec.structs import asdict, replace

from capkit.apis.clouds import is_bedrock_id, provider_at
from capkit.apis.models import model_facts, same_model
from capkit.config import Config, Route
from capkit.config.sections import EVERY_MODEL, RATE_NAMES, Prices, check_prices
from capkit.errors import CapkitError
from capkit.prices.rates import MEDIA, Rates, Tier

_CONTEXTS = {
    "fast": {"speed": "fast", "service_tier": "fast"},
    "priority": {"service_tier": "priority"},
    "flex": {"service_tier": "flex"},
    "ultrafast": {"service_tier": "ultrafast"},
    "batch": {"processing": "batch"},
}
# Multiples that the providers document and the price list lacks. Anthropic's priority tier is paid for in advance.
_PREMIUM_FACTORS = {"anthropic": {"us": 1.1, "priority": 1.0}, "openai": {"ultrafast": 6.0}}


def freeze_prices(
    config: Config,
    wanted: Mapping[str, Mapping[str, str]],
    hosts: Mapping[str, str | None] | None = None,
    named: Mapping[tuple[str, str], str] | None = None,
    stored: Mapping[str, Mapping[str, Rates | None]] | None = None,
) -> dict[str, dict[str, Rates | None]]:
    """Rates for every route and model, or None where nothing says what a model costs.

    `wanted` maps each route, baseline first, to its models as sent and the baseline's model for the same rows.
    `hosts` names the host of routes that the config does not define. `named` gives, by route and model as sent, the
    model that the rows themselves name. `stored` rates stand in for the list prices.
    """
    models = {model for by_model in wanted.values() for model in by_model.values()}
    common, baseline = check_prices(config.prices), next(iter(wanted), "")
    _refuse_flat_rates(common, models)

    def rates(name: str, model: str, original: str) -> Rates | None:
        if frozen := (stored or {}).get(name, {}).get(model):
            return _override(frozen, _given(common, [model, original]))
        route, base = (_serving(config, one, row_models[name, model]) for one in (name, baseline))
        host, base_host = (
            (hosts or {}).get(one, at.billing_host if at else None) for one, at in ((name, route), (baseline, base))
        )
        own = check_prices(route.prices if route else {})
        _refuse_flat_rates(
            own, {one for sent, one in wanted[name].items() if _serving(config, name, row_models[name, sent]) is route}
        )
        settled = _settle(model, original, host, base_host, common, own)
        # At a cloud, a deployment's or a profile's name may say nothing of its model.
        if settled is None and base and base.platform:
            return _settle(model, row_models[name, model], host, base_host, common, own)
        return settled

    row_models = {(name, sent): one for name in wanted for sent, one in wanted[name].items()} | dict(named or {})
    return {name: {sent: rates(name, sent, one) for sent, one in by_model.items()} for name, by_model in wanted.items()}


def _serving(config: Config, name: str, model: str) -> Route | None:
    return config.routes[name].serving(model) if name in config.routes else None


def _refuse_flat_rates(prices: Prices, models: set[str]) -> None:
    """One set of rates cannot be right for several models. A fee can."""
    flat = prices.get(EVERY_MODEL)
    if flat is None or all(getattr(flat, name) is None for name in RATE_NAMES):
        return
    if any(not same_model(model, min(models)) for model in models):
        raise CapkitError(
            f"The config gives one set of prices, but the requests name {len(models)} models. "
            'Give each its own table, as in [prices."MODEL"], or leave the rates out to have them looked up.'
        )


def _settle(
    model: str, original: str, host: str | None, baseline_host: str | None, common: Prices, own: Prices
) -> Rates | None:
    """The rates of one model on one route."""
    names = [model, original]
    listed = None
    if not same_model(model, original) and not _complete(_given(own, names)):
        listed = look_up(model, host)
        if listed and look_up(original, baseline_host):  # another real model, to which the baseline's do not apply
            common = {name: price for name, price in common.items() if name != EVERY_MODEL}
            names = [model]
    given = _given(common, names) | _given(own, [model, original])
    if not _complete(given) and listed is None:
        at_host = look_up(model, host)
        # A provider, or a host with a price list of its own, has the last word. Any other passes the baseline's on.
        is_own = provider_at(host) or is_bedrock_id(model) or (host != baseline_host and at_host != look_up(model))
        listed = at_host if at_host and is_own else look_up(original, baseline_host)
    rates = _override(listed, given)
    if rates and len(names) > 1 and not same_model(model, original) and not (own.keys() | common.keys()) & {model}:
        rates = replace(rates, notes=(*rates.notes, "The route's model is an alias, priced as the baseline's model."))
    return rates


def _given(prices: Prices, names: list[str]) -> dict[str, Any]:
    """What a table of the config sets for the first of these models that it names."""
    exact = [name for name in names if name in prices]
    alike = [key for name in names for key in prices if same_model(key, name)]
    tables = [prices[key] for key in (EVERY_MODEL, *(exact + alike)[:1]) if key in prices]
    return {key: value for table in tables for key, value in asdict(table).items() if value is not None}


def _complete(given: dict[str, Any]) -> bool:
    """Whether the config leaves no rate to look up."""
    return all(name in given for name in RATE_NAMES)


def _override(listed: Rates | None, given: dict[str, Any]) -> Rates | None:
    """List prices with the config's laid over them; cache rates left out keep their ratio to input."""
    if tier := given.pop("long_context", None):
        given["tiers"] = (Tier(tier.above_tokens, tier.input_factor, tier.output_factor, tier.input_factor),)
    if factors := given.pop("tier_factors", None):
        given["premium_factors"] = (listed.premium_factors if listed else {}) | factors
    if listed is None:
        if "input" not in given or "output" not in given:
            return None
        free: dict[str, Any] = dict.fromkeys((*RATE_NAMES, *MEDIA), 0.0) if given["input"] == 0 else {}
        return Rates(**(free | given))
    if not given:
        return listed
    scale = given.get("input", listed.input) / (listed.input or 1)
    scaled = {name: rate * scale for name in RATE_NAMES if name.startswith("cache") and (rate := getattr(listed, name))}
    return replace(
        listed,
        source=listed.source if listed.source.startswith("config") else f"config and {listed.source}",
        **(scaled | given),
    )


@cache
def look_up(model: str, host: str | None = None, day: date | None = None) -> Rates | None:
    """A model's list prices on a day (today), at this host if the library knows it and else at the model's maker."""
    from genai_prices.data_snapshot import get_snapshot  # slow to import

    snapshot, is_regional = get_snapshot(), (at := provider_at(host)) and at.is_regional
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
            rates = _rates(provider.id, entry, day or datetime.now(UTC).date())
            return _regional(rates, model_facts(entry.id).regional_factor) if rates and is_regional else rates
    return None


def _regional(rates: Rates, factor: float) -> Rates:
    """The rates at a host that keeps calls within a region. The price list knows those of Bedrock alone."""
    if factor == 1:
        return rates
    scaled = {name: rate * factor for name in (*RATE_NAMES, *MEDIA) if (rate := getattr(rates, name))}
    return replace(rates, notes=(*rates.notes, f"A regional host costs {factor - 1:.0%} more."), **scaled)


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
    facts = model_facts(entry.id)
    write, long_write = _base(listed.get("cache_write_mtok")), _base(listed.get("cache_write_1h_mtok"))
    if write is None or write < input_rate:  # a smaller figure is a storage charge on top of the input rate
        write = input_rate + (write or 0)
    if long_write is None and write > input_rate and facts.long_write_factor:
        long_write = input_rate * facts.long_write_factor
        notes.append("The price list has no rate for long-lived writes; the maker's multiple of input is used.")

    factors = dict(_PREMIUM_FACTORS.get(provider_id, {}))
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
        audio_input=_base(listed.get("input_audio_mtok")) or (input_rate if facts.audio_as_text else None),
        audio_output=_base(listed.get("output_audio_mtok")),
        image_output=_base(listed.get("output_image_mtok")),
        tiers=_tiers(listed),
        search_usd=(_base(listed.get("web_searches_kcount")) or 0) / 1000,
        request_usd=(_base(listed.get("requests_kcount")) or 0) / 1000,
        premium_factors=factors,
        peak_factor=peak_factor,
        max_output_tokens=facts.max_output_tokens,
        context_tokens=entry.context_window,
        priced_as=f"{provider_id}: {entry.id}",
        source="genai-prices",
        version=version("genai-prices"),
        date=_latest_change(day),
        notes=tuple(notes),
    )


@cache
def _latest_change(day: date) -> str:
    """The date of the list's newest price that has taken effect. The list bears no date, and is at least this new."""
    from genai_prices.data_snapshot import get_snapshot

    entries = [entry for provider in get_snapshot().providers for entry in provider.models]
    prices = [price for entry in entries if isinstance(entry.prices, list) for price in entry.prices]
    starts = [getattr(price.constraint, "start_date", None) for price in prices]
    return max((start.isoformat() for start in starts if start and start <= day), default="")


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
