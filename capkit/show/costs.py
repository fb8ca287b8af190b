"""The sections on caching and cost, for the replay notebook; the cache notebook shares several."""

from typing import Any

import pandas as pd

from capkit.cache.calls import Seen, first_pass
from capkit.cache.outcomes import COLD, NEVER_ASKED, TOO_SHORT
from capkit.cache.tables import break_table, delivery_table
from capkit.config.costs import RATE_NAMES
from capkit.cost import working as work
from capkit.cost.study import Study
from capkit.show.page import say, table
from capkit.text import counted, duration, usd

Calls = dict[str, list[Seen]]


def delivery(by_route: Calls) -> None:
    """Requested against delivered: a sentence for each route, then every model and workload."""
    sentences = []
    for route, everything in by_route.items():
        calls = first_pass(everything)
        outcomes = [call.outcome for call in calls]
        asked, short = sum(bool(call.ask.way) for call in calls), outcomes.count(TOO_SHORT)
        too_short = f", {short:,} of them on a prompt too short to cache" if short else ""
        if calls:
            sentences.append(
                f"On `{route}`, {asked:,} of {counted(len(calls), 'successful call')} asked for caching{too_short}."
            )
    say(" ".join(sentences) or "No call succeeded, so nothing is known about caching.")
    frame = delivery_table(by_route)
    if not frame.empty:
        same = [name for name in ("route", "model", "streamed") if frame[name].nunique() == 1]
        table(frame.drop(columns=same), {"cached_share": ".1%"})
    untagged = [
        call
        for calls in by_route.values()
        for call in first_pass(calls)
        if call.baseline and call.time_s and call.shares_cache
    ]
    if rows := len({call.row for call in untagged if call.outcome not in (TOO_SHORT, NEVER_ASKED)}):
        say(
            f"On {counted(rows, 'row')} the routes shared the provider's cache, because a request with signed "
            "reasoning cannot be tagged to keep them apart. The cached share flatters whichever route came second; "
            "the costs allow for that."
        )


def causes(by_route: Calls) -> None:
    """Why calls missed: our prompt, expiry, or the route."""
    frame = break_table(by_route)
    if frame.empty:
        cold = sum(call.outcome == COLD for calls in by_route.values() for call in calls)
        return say(
            f"No prefix is seen to break, expire or miss. {counted(cold, 'call')} used a prefix for the first time."
        )
    totals = frame.groupby("cause")["calls"].sum().sort_values(ascending=False)
    reasons = "; ".join(f"{cause}, {calls:,}" for cause, calls in totals.items())
    say(f"{counted(int(totals.sum()), 'call')} missed the cache, first uses aside. By cause: {reasons}.")
    table(frame.loc[:, (frame != "").any()].drop(columns=["route"] if len(by_route) == 1 else []))


def money_keys(study: Study) -> tuple[str, str, str]:
    """The keys of a route's cost and gap, and their period: a month if the traffic is known."""
    if study.model.demand.calls_per_day is None:
        return "usd_per_1000_calls", "gap_usd_per_1000_calls", "per 1,000 calls"
    return "monthly_usd", "monthly_gap_usd", "a month"


def gap_sentence(study: Study, route: str, brief: bool = False) -> str:
    """What a route costs beyond the baseline, with its range, or why that is unknown. `brief` suits a headline."""
    _, key, period = money_keys(study)
    figures = study.routes[route]
    gap, ends = figures[key], figures[f"{key}_range"]
    if brief and gap is None:
        return "What it costs is unknown."
    if ends is None:
        return (
            f"The cost of `{route}` is unknown: only {figures['priced_share']:.0%} of the traffic has prices and "
            "token counts on both routes."
        )
    low, high = map(usd, ends)
    between = f"{low} to {high}" + (", where a minus is a saving" if "-" in low else "")
    if gap is None and any(study.priced[name].profile.unreported.any() for name in (route, study.run.baseline)):
        return (
            f"The cost of `{route}` is unknown, because nothing reports what was cached. From fully cached to "
            f"uncached, it is {low} to {high} {period} more than the baseline."
        )
    if gap is None:
        return (
            f"Whether `{route}` costs more or less depends on how often production reuses these prompts, which the "
            f"sample does not show: the gap {period} is {between}. Real arrivals (`log` under `[traffic]`) settle it."
        )
    spread = f" (range {between})" if low != high else ""
    name, than = ("It", study.run.baseline) if brief else (f"`{route}`", f"the baseline{spread}")
    if usd(abs(gap)) == usd(0):
        return f"{name} costs the same as {than}."
    return f"{name} costs {usd(abs(gap))} {period} {'more' if gap > 0 else 'less'} than {than}."


def working(study: Study) -> None:
    """The gap, then each step from the price of a call to the cost of a month, then the gap's parts and workloads."""
    for route in list(study.routes)[1:]:
        later_s = work.ttft_gap_s(study.calls[route])
        later_ms = round(1000 * (later_s or 0))
        wait = f"{abs(later_ms):,} ms {'later' if later_ms > 0 else 'sooner'}" if later_ms else "just as soon"
        say(
            gap_sentence(study, route)
            + (f" Its answers typically start {wait} (median time to first token)." if later_s is not None else "")
        )
    if all(figures["usd_per_1000_calls_range"] is None for figures in study.routes.values()):
        return
    steps = work.working(study)
    say(
        f"{study.model.demand.assumptions[0]} The prefix is the start of a prompt that calls have in common. A call "
        "writes it to the cache, reads it from there, or sends it uncached. Each count below times its price gives "
        "a cost, and the costs add up to the total. Tokens and prices are averages over the calls."
    )
    usual = 2 if steps.iloc[-1].max() >= 100 else 4
    decimals = [0, 0, 0, 6, 6, 6, 2, 2, 2, *[usual] * (len(steps) - 9)]  # sizes, prices, counts, costs
    steps = steps.apply(lambda column: [round(value, places) for value, places in zip(column, decimals, strict=True)])
    table(steps, dict.fromkeys(steps.columns, _amount))
    parts = work.gap_parts(study)
    if not parts.empty and parts["gap"].abs().max() > 0.005:
        say(f"The gap is the cost beyond the baseline's. Its parts, {_period(study)}:")
        table(parts, dict.fromkeys(parts.columns[1:], usd))
    if len(study.rows_of) > 1:
        cost, gap, _ = money_keys(study)
        rows: dict[str, dict[str, Any]] = {}
        for entry in sorted(study.workloads, key=lambda entry: -entry["share"]):
            row = rows.setdefault(entry["workload"], {"workload": entry["workload"], "share of calls": entry["share"]})
            row[f"cost on {entry['route']}"] = entry[cost]
            if entry["route"] != study.run.baseline:
                row[f"gap on {entry['route']}"] = entry[gap]
        frame = pd.DataFrame(rows.values())
        say(f"By workload, {_period(study)}:")
        table(frame, {"share of calls": ".1%", **dict.fromkeys(frame.columns[2:], usd)})


def lifetimes(study: Study) -> None:
    """Both lifetime rules, then five minutes or one hour."""
    if study.model.demand.calls_per_day is None and study.model.demand.arrivals is None:
        return say("Which lifetime is cheaper depends on the traffic, which is not given; the plot shows how.")
    rules = work.lifetime_rules(study)
    if not rules.empty:
        say(f"{_headline_rule(study.calls)} The cost {_period(study)} under each rule:")
        table(rules, {"cost": usd, "gap": usd})
    choice(work.lifetime_choice(study), _period(study))


def _headline_rule(by_route: Calls) -> str:
    """Which lifetime rule the headline figures follow."""
    rules = {call.ask.rule for calls in by_route.values() for call in calls if call.ask.size}
    if {rule.refresh for rule in rules} == {False}:
        return "The figures above count a cache entry's lifetime from its write."
    if all(rule.refresh for rule in rules):
        return (
            "The figures above take each read to restart a cache entry's lifetime, as most providers do. "
            "Counting it from the write instead means more writes."
        )
    return "The figures above follow each provider's rule on whether a read restarts a cache entry's lifetime."


def choice(frame: pd.DataFrame, period: str) -> None:
    """Five minutes or one hour, and the hit rate at which caching breaks even."""
    if frame.empty:
        return say("No priced workload here has a choice of lifetime.")
    better = frame[frame["cheapest"].notna() & (frame["cheapest"] != frame["asks for"])]
    advice = "; ".join(f"`{row.workload}` with {row.cheapest}" for row in better.head(5).itertuples())
    say(
        f"These would cost less: {advice}." if advice else "Every workload already asks for its cheapest lifetime.",
        f"The table gives the cost {period} of each choice. Break-even is the share of calls that must find the "
        "cache for caching to cost less than no cache.",
    )
    money = dict.fromkeys(("no cache", "usual lifetime", "longer lifetime"), usd)
    table(frame, money | dict.fromkeys(("break-even, usual", "break-even, longer"), ".1%"))


def assumptions(study: Study) -> None:
    """What the figures assume, and the prices behind them."""
    model = study.model
    kinds = {clock.kind for clock in model.layers.clocks}
    notes = [
        *model.demand.assumptions,
        "All routes are priced with the baseline's output, so answers of different lengths do not move the gap.",
        *cache_assumptions(study.calls),
    ]
    if "conversation" in kinds and model.demand.turns is None:
        notes.append(
            "Nothing gives the pauses within conversations, so each turn is taken to come within the lifetime."
        )
    named = model.demand.names_prefixes
    if any(clock.kind == "one-off" and not (named and clock.is_head) for clock in model.layers.clocks):
        notes.append(
            "A prefix that the sample shows only once is taken to be used only once; the range allows for reuse."
        )
    for name, route in study.priced.items():
        if route.profile.caches > 1:
            notes.append(f"Calls through `{name}` are spread at random over {route.profile.caches} upstream caches.")
        if 0 < (share := study.routes[name]["priced_share"]) < 1:
            notes.append(f"Only {share:.1%} of the traffic could be priced on `{name}`; the rest is left out.")
    if study.run.stopped:
        notes.append("The run is incomplete, so the rows that were answered stand in for the rest of their workload.")
    say(
        " ".join(notes),
        "A range covers both lifetime rules, sampling error, and what the sample or the counts leave open.",
    )
    prices(study.calls)


def cache_assumptions(by_route: Calls) -> list[str]:
    """A sentence for each model whose lifetime is capkit's assumption."""
    rules = {call.model: call.ask.rule for calls in by_route.values() for call in calls if call.ask.size}
    return [
        f"No lifetime is documented for {model}; {duration(rule.ttl_s)} is used (`ttl_s` under `[traffic]`)."
        for model, rule in list(rules.items())[:5]
        if not rule.documented
    ]


def prices(by_route: Calls) -> None:
    """The prices used, in USD per million tokens."""
    say("Prices, in USD per million tokens:")
    table(work.price_table(by_route), dict.fromkeys(RATE_NAMES, "g"))


def _period(study: Study) -> str:
    return money_keys(study)[2].replace("a month", "per month")


def _amount(value: float) -> str:
    """A figure that is already rounded, with no needless zeros beyond the cents."""
    whole, _, decimals = f"{value + 0.0:,.6f}".rstrip("0").partition(".")
    return f"{whole}.{decimals:0<2}" if decimals else whole
