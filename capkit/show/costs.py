"""The sentences and tables on cost that the replay and cache notebooks share."""

from collections.abc import Iterable

import pandas as pd

from capkit.config.sections import RATE_NAMES
from capkit.cost.model import KINDS, CostModel
from capkit.logs.names import shown_model
from capkit.prices import Rates
from capkit.show.page import say, table
from capkit.text import duration

_KIND_NAMES = {kind: kind.replace("_", " ") for kind in KINDS} | {
    "uncached": "uncached input",
    "read": "reads",
    "write": "writes",
    "long_write": "long-lived writes",
}
_MOST_WORKLOADS = 6  # worked through on the page; working.csv has them all


def working(costs: pd.DataFrame) -> None:
    """For each workload and route, the calls times each kind of token times its price, so that a reader can redo it."""
    priced = costs.dropna(subset="total_usd").query("calls > 0")
    most_expensive = priced.groupby("workload")["total_usd"].max().nlargest(_MOST_WORKLOADS).index
    lines = []
    for line in priced.set_index("workload").loc[most_expensive].reset_index().to_dict("records"):
        names = [
            line["workload"] + f", {line['model']}" * (priced["model"].nunique() > 1),
            line["route"],
            line["calls"],
        ]
        kinds = [(name, line[f"{kind}_tokens"], line[f"{kind}_usd"]) for kind, name in _KIND_NAMES.items()]
        parts = [(name, tokens / line["calls"], 1e6 * usd / tokens, usd) for name, tokens, usd in kinds if usd >= 0.005]
        parts += [("fees", None, None, line["fees_usd"])] * bool(line["fees_usd"]) + [
            ("total", None, None, line["total_usd"])
        ]
        lines += [(*(names if not at else ["", "", None]), *part) for at, part in enumerate(parts)]
    columns = ["workload", "route", "calls", "kind", "tokens a call", "USD a million", "cost_usd"]
    table(
        pd.DataFrame(lines, columns=columns),
        {"calls": ",.0f", "tokens a call": ",.2f", "USD a million": ".4g"},
        missing="",
    )
    if (others := priced["workload"].nunique() - len(most_expensive)) > 0:
        say(f"The other {others:,} workloads cost less, and are worked out in the same way.")


def lifetimes(choices: pd.DataFrame, period: str) -> None:
    """The cost of each lifetime, given the frame of `lifetime_costs` with the `cheapest` choice added."""
    if choices.empty:
        return say("No priced workload here has a choice of lifetime that changes its cost.")
    say(
        f"The cost {period} with no cache, and with the short or the long lifetime. Break-even is the share of calls "
        "that must find the cache for caching to cost less than no cache."
    )
    shown = choices.assign(cheapest=choices["cheapest"].str.removesuffix("_usd").str.replace("_", " "))
    table(
        shown.rename(columns=lambda name: name.replace("_break_even_share", " break-even")),
        dict.fromkeys(("short break-even", "long break-even"), ".1%"),
    )


def assumptions(models: Iterable[CostModel]) -> None:
    """The lifetimes that capkit had to assume, and the prices used."""
    assumed: dict[str, str] = {}
    prices: dict[tuple[str, str], Rates | None] = {}
    for model in models:
        for name, route in model.routes.items():
            for group, behaviour, rule, rates in zip(
                model.demand.trace.groups, route.behaviours, route.rules, route.rates, strict=True
            ):
                prices[name, shown_model(group.model)] = prices.get((name, shown_model(group.model))) or rates
                if rule.caches and not (rule.ttl_documented or behaviour.ttl_s):
                    assumed[shown_model(group.model)] = duration(rule.ttl_s)
    notes = [
        f"No lifetime is documented for {model}; {ttl} is used (`ttl_s` under `[traffic]`)."
        for model, ttl in assumed.items()
    ]
    say(" ".join(notes[:5]), "Prices, in USD per million tokens:")
    lines = [
        {"route": route, "model": model, **{name: getattr(rates, name, None) for name in (*RATE_NAMES, "fee_percent")}}
        | {"source": _source(rates)}
        for (route, model), rates in prices.items()
    ]
    table(pd.DataFrame(lines), dict.fromkeys(RATE_NAMES, "g"))


def _source(rates: Rates | None) -> str:
    if rates is None:
        return "No price is known, or no call was answered. Give a price under `[prices]`."
    origin = ", ".join(filter(None, [f"{rates.source} {rates.version}".strip(), rates.priced_as, rates.date]))
    tiers = [
        f"Above {tier.above_tokens:,} tokens, input costs {tier.input_factor:g} times as much." for tier in rates.tiers
    ]
    return " ".join([f"{origin}.", *tiers, *rates.notes])
