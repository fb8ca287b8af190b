"""Settle each route's prices before a run: the list prices, then `[prices]`, then the route's own."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import asdict, replace

from capkit.apis.models import same_model
from capkit.config import Config
from capkit.config.costs import EVERY_MODEL, RATE_NAMES, Prices, check_prices
from capkit.errors import CapkitError
from capkit.prices.lookup import look_up
from capkit.prices.rates import Rates, Tier


def freeze_prices(
    config: Config, wanted: Mapping[str, Mapping[str, str]], hosts: Mapping[str, str | None] | None = None
) -> dict[str, dict[str, Rates | None]]:
    """Rates for every route and model, or None where nothing says what a model costs.

    `wanted` maps each route, baseline first, to its models as sent and the baseline's model for the same rows.
    `hosts` names the host of routes that the config does not define.
    """
    models = {model for by_model in wanted.values() for model in by_model.values()}
    own = {name: check_prices(config.routes[name].prices) if name in config.routes else {} for name in wanted}
    common = check_prices(config.prices)
    for prices in (common, *own.values()):
        _refuse_flat_rates(prices, models)
    host_of = {name: urlsplit(route.base_url or "").hostname for name, route in config.routes.items()}
    host_of.update(hosts or {})
    baseline_host = host_of.get(next(iter(wanted), ""))
    return {
        name: {
            model: _settle(model, original, host_of.get(name), baseline_host, common, own[name])
            for model, original in by_model.items()
        }
        for name, by_model in wanted.items()
    }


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
        at_host = look_up(model, host) if host != baseline_host else None
        # A host with a price list of its own has the last word; any other passes the baseline's prices on.
        listed = at_host if at_host and at_host != look_up(model) else look_up(original, baseline_host)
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
    if listed is None:
        if "input" not in given or "output" not in given:
            return None
        free: dict[str, Any] = dict.fromkeys(RATE_NAMES, 0.0) if given["input"] == 0 else {}
        return Rates(date=datetime.now(UTC).date().isoformat(), **(free | given))
    if not given:
        return listed
    scale = given.get("input", listed.input) / listed.input
    scaled = {name: getattr(listed, name) * scale for name in RATE_NAMES if name.startswith("cache")}
    return replace(listed, source=f"config and {listed.source}", **(scaled | given))
