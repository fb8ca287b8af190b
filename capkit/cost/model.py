"""The cost model: production's calls under each route's behaviour, from TTL windows to tokens and dollars."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.models import Model
from capkit.cache.charges import bill_of, priced, total_usd
from capkit.cache.model import Behaviour, Play
from capkit.cost.demand import Demand
from capkit.cost.windows import route_windows
from capkit.findings import PARTS
from capkit.groups import grouped
from capkit.prices import Bill, Rates, break_even_hit_rate
from capkit.trace import LONG_TTL_S, Array, Trace, copy_of

if TYPE_CHECKING:  # `capkit audit` makes no frame, and need not wait for pandas
    import pandas as pd

KINDS = Bill._fields[:-1]  # of token
TOKEN_COLUMNS = [f"{kind}_tokens" for kind in KINDS]
USD_COLUMNS = [f"{kind}_usd" for kind in Bill._fields]
_PRICED_AT_ONCE = 20_000
UNCACHED = Behaviour(read_share=0, stored_share=0)

Lifetime = Literal["short", "long"]


class RouteModel(Struct, frozen=True):
    """How one route treats each group of the demand's calls. A group without rates is not priced."""

    behaviours: list[Behaviour]
    rules: list[Model]
    rates: list[Rates | None]
    # Of the reads of calls that were logged without their prompt. None: as the route does for the calls like them.
    unlogged_read_share: float | None = None

    def behaving(self, **changes: object) -> "RouteModel":
        """The same route, were its behaviour different."""
        return replace(self, behaviours=[replace(one, **changes) for one in self.behaviours])

    def of_groups(self, chosen: list[int]) -> "RouteModel":
        """The same route, for only these groups."""
        lists = {name: [getattr(self, name)[at] for at in chosen] for name in ("behaviours", "rules", "rates")}
        return replace(self, **lists)

    def with_rules(self, **changes: object) -> "RouteModel":
        """The same route, were its providers' rules different."""
        return replace(self, rules=[replace(rule, **changes) for rule in self.rules])


class CostModel(Struct, frozen=True):
    """Everything that a month's cost follows from."""

    demand: Demand
    routes: dict[str, RouteModel]  # baseline first

    def __repr__(self) -> str:
        return f"<Cost model of {len(self.demand.trace.calls):,} calls on {len(self.routes)} routes>"

    @property
    def days(self) -> float | None:
        """How many days the costs cover; None if the volume is unknown, and they are for 1,000 calls."""
        production = self.demand.production
        return production.traffic.days_per_month if production.calls_per_day else None

    @property
    def notes(self) -> list[str]:
        """Where the traffic comes from, and what is assumed of it."""
        return list(self.demand.notes)

    @property
    def period(self) -> str:
        """The same, in words."""
        return "a month" if self.days else "per 1,000 calls"

    def is_unreported(self, route: str, total_usd: "pd.Series[float]") -> "pd.Series[bool]":
        """Which of a route's costs turn on cache counters that it does not report. Only a replay can tell."""
        import pandas as pd

        return pd.Series(False, total_usd.index)


def ttl_windows(model: CostModel) -> "pd.DataFrame":
    """One row for each route, call and prefix: the tokens that it adds, and the chance that they must be written."""
    import pandas as pd

    from capkit.frames import sealed

    demand, calls = model.demand, model.demand.trace.calls
    alike = grouped(model.routes, lambda name: (*model.routes[name].behaviours, *model.routes[name].rules))
    played = {names[0]: pd.DataFrame(_windows(demand, model.routes[names[0]]), copy=False) for names in alike.values()}
    by_route = [played[next(names[0] for names in alike.values() if name in names)] for name in model.routes]
    windows = pd.concat(by_route, ignore_index=True)
    call = windows["call"].to_numpy()
    route = np.repeat(np.arange(len(by_route), dtype=np.int16), [len(frame) for frame in by_route])
    columns: dict[str, object] = {"route": pd.Categorical.from_codes(route, pd.Index(model.routes))}
    for names, codes in zip(demand.lines.levels, demand.lines.codes, strict=True):
        columns[str(names.name)] = pd.Categorical.from_codes(codes[demand.line_of][calls["group"]][call], names)
    time_s = calls["time_s"] - calls["time_s"][0] if demand.is_played else np.full(len(calls), np.nan)
    columns |= {"time_s": time_s.astype(np.float32)[call], "calls": calls["weight"][call]}
    return sealed(pd.DataFrame(columns | dict(windows.items()), copy=False))


def monthly_costs(model: CostModel, windows: "pd.DataFrame | None" = None) -> "pd.DataFrame":
    """One row for each route, workload and model: calls, and tokens and USD of each kind, in a month or 1,000 calls."""
    import pandas as pd

    from capkit.frames import sealed

    costs = {}
    for name, route in model.routes.items():
        own = (
            None
            if windows is None
            else windows.loc[windows["route"] == name, ["call", "tokens", "long", "write_chance"]]
        )
        costs[name] = lines = line_costs(model.demand, route, own)
        lines.loc[model.is_unreported(name, lines["total_usd"]), lines.columns != "calls"] = np.nan
    return sealed(pd.concat(costs, names=["route"]).reset_index())


def lifetime_costs(model: CostModel) -> "pd.DataFrame":
    """What each workload that has a choice would cost on the first route with no cache, and with either lifetime."""
    import pandas as pd

    demand, route = model.demand, next(iter(model.routes.values()))
    choices = {"no_cache_usd": line_costs(demand, route.behaving(read_share=0, stored_share=0))["total_usd"]}
    for lifetime in ("short", "long"):
        choices[f"{lifetime}_usd"] = line_costs(asking_for(demand, lifetime), route)["total_usd"]
    rates = dict(zip(demand.line_of.tolist(), route.rates, strict=True))
    hit_rates: dict[str, Any] = {
        f"{lifetime}_break_even_share": [
            own and break_even_hit_rate(own, long=long) for _, own in sorted(rates.items())
        ]
        for lifetime, long in (("short", False), ("long", True))
    }
    costs = pd.DataFrame(choices).assign(**hit_rates)
    return costs[(costs["short_usd"] - costs["long_usd"]).abs() > 0].reset_index()


def asking_for(demand: Demand, lifetime: Lifetime) -> Demand:
    """The same calls, had every request asked for this lifetime."""
    calls, is_long = copy_of(demand.trace.calls), lifetime == "long"
    calls["long"] = is_long
    groups = [group._replace(ttl_s=LONG_TTL_S if is_long else None) for group in demand.trace.groups]
    return replace(demand, trace=replace(demand.trace, calls=calls, groups=groups))


def line_costs(demand: Demand, route: RouteModel, windows: "pd.DataFrame | None" = None) -> "pd.DataFrame":
    """The period's calls, tokens and USD for each workload and model. Without `windows`, they are worked out."""
    import pandas as pd

    bill = bill_of(demand.trace.calls, *_input_tokens(demand, route, windows))
    margin = demand.trace.per_call(one.price_factor for one in route.behaviours)
    sums = [demand.by_line(each) for each in (1.0, *bill[:-1])]
    sums += [demand.by_line(each * margin) for each in priced(demand.trace, bill, route.rates)]
    total = np.sum(sums[-len(USD_COLUMNS) :], axis=0)
    return pd.DataFrame(
        np.transpose([*sums, total]), demand.lines, ["calls", *TOKEN_COLUMNS, *USD_COLUMNS, "total_usd"]
    )


def line_usd(demand: Demand, route: RouteModel) -> Array:
    """Their total alone."""
    return demand.by_line(call_usd(demand, route))


def call_usd(demand: Demand, route: RouteModel) -> Array:
    """What each call costs."""
    margin = demand.trace.per_call(one.price_factor for one in route.behaviours)
    return usd_of(demand.trace, route.rates, *_input_tokens(demand, route)) * margin


def usd_of(trace: Trace, rates: list[Rates | None], *tokens: Array) -> Array:
    """What each call costs, given the tokens that `bill_of` takes. A bill is twenty arrays, so it goes in parts."""
    usd = np.empty(len(trace.calls))
    for start in range(0, len(usd), _PRICED_AT_ONCE):
        at = slice(start, start + _PRICED_AT_ONCE)
        bill = bill_of(trace.calls[at], *(each[at] for each in tokens))
        usd[at] = total_usd(replace(trace, calls=trace.calls[at]), bill, rates)
    return usd


def gap_parts(usual: RouteModel, route: RouteModel, usd: Callable[[RouteModel], Array]) -> dict[str, Array]:
    """Change one route into another a part at a time, and return what each step costs."""
    steps = [one.steps_to(other) for one, other in zip(usual.behaviours, route.behaviours, strict=True)]
    between = [replace(usual, behaviours=[own[part] for own in steps], rules=route.rules) for part in PARTS[:-1]]
    return dict(zip(PARTS, np.diff([usd(one) for one in (usual, *between, route)], axis=0), strict=True))


def _input_tokens(demand: Demand, route: RouteModel, windows: "pd.DataFrame | None" = None) -> list[Array]:
    """What each call reads, writes, writes for the longer lifetime, and sends in all."""
    trace, calls = demand.trace, demand.trace.calls
    read, written, long = _by_call(_windows(demand, route) if windows is None else windows, len(calls))
    for line in np.unique(demand.line[calls["end"] == 0]):
        _add_unlogged(demand, route, line, read, written, long)

    # A cache that matches any prefix has no writes to bill.
    pays = trace.per_call(rule.caches != "any prefix" for rule in route.rules)
    factor = trace.per_call(one.token_factor for one in route.behaviours)
    added = trace.per_call(one.added_tokens for one in route.behaviours)
    return [read, written * pays, long * pays, calls["input_tokens"] * factor + added]


def _by_call(windows: Any, count: int) -> list[Array]:
    """The tokens that each call reads, writes, and writes for the longer lifetime."""
    call, tokens = np.asarray(windows["call"]), np.asarray(windows["tokens"], float)
    stored = np.bincount(call, tokens, count)
    tokens = tokens * np.asarray(windows["write_chance"])
    written, long = np.bincount(call, tokens, count), np.bincount(call, tokens * np.asarray(windows["long"]), count)
    return [each.astype(float) for each in (stored - written, written, long)]


def _windows(demand: Demand, route: RouteModel) -> dict[str, Array]:
    return route_windows(Play(replace(demand.trace, rules=route.rules), route.behaviours), demand)


def _add_unlogged(demand: Demand, route: RouteModel, line: int, read: Array, written: Array, long: Array) -> None:
    """A line's calls without a prompt keep their logged counts, scaled as the route scales those of calls like them."""
    calls = demand.trace.calls
    lines, prompted = demand.line, calls["end"] > 0
    chosen, like = ~prompted & (lines == line), prompted & (lines == line)
    inputs, logged_read = np.nan_to_num(calls["input_tokens"]), np.nan_to_num(calls["cache_read_tokens"])
    logged_stored = logged_read + np.nan_to_num(calls["cache_write_tokens"])

    if not like.any():
        like = prompted & np.array([model == demand.names[line][1] for _, model in demand.names])[lines]
        # Calls that were never cached say nothing of those that were.
        like &= logged_stored[like].any() or not logged_stored[chosen].any()

    def scaled(logged: Array, modelled: Array) -> Array:
        if not like.any():
            return logged[chosen]
        logged = logged if logged[like].any() else inputs  # the log's own route cached nothing
        return logged[chosen] * modelled[like].sum() / max(1, logged[like].sum())

    reads, stored = scaled(logged_read, read), np.minimum(scaled(logged_stored, read + written), inputs[chosen])
    if route.unlogged_read_share is not None:
        reads, stored = logged_read[chosen] * route.unlogged_read_share, logged_stored[chosen]
    logged_long = np.nan_to_num(calls["long_write_tokens"] / calls["cache_write_tokens"].clip(min=1))[chosen]
    long_share = long[like].sum() / written[like].sum() if written[like].any() else logged_long
    read[chosen] = np.minimum(reads, stored)
    written[chosen] = stored - read[chosen]
    long[chosen] = written[chosen] * long_share
