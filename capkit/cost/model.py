"""The cost model: production's calls under each route's behaviour, from TTL windows to tokens and dollars."""

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.models import Model
from capkit.cache.charges import bill_of, priced
from capkit.cache.model import Behaviour, Play
from capkit.cost.demand import Demand
from capkit.cost.windows import route_windows
from capkit.prices import Bill, Rates
from capkit.trace import Array

KINDS = Bill._fields[:-1]  # of token
TOKEN_COLUMNS = [f"{kind}_tokens" for kind in KINDS]
USD_COLUMNS = [f"{kind}_usd" for kind in Bill._fields]


class RouteModel(Struct, frozen=True):
    """How one route treats each group of the demand's calls. A group without rates is not priced."""

    behaviours: list[Behaviour]
    rules: list[Model]
    rates: list[Rates | None]
    # Of the reads of calls that were logged without their prompt. None: as the route does for the calls like them.
    unlogged_read_share: float | None = None

    def with_rules(self, **changes: object) -> "RouteModel":
        """The same route, were its providers' rules different."""
        return replace(self, rules=[replace(rule, **changes) for rule in self.rules])


def play_of(demand: Demand, route: RouteModel) -> Play:
    """The demand's calls on a route."""
    return Play(replace(demand.trace, rules=route.rules), route.behaviours)


def line_costs(demand: Demand, route: RouteModel, windows: pd.DataFrame | None = None) -> pd.DataFrame:
    """The period's calls, tokens and USD for each workload and model. Without `windows`, they are worked out."""
    trace, calls = demand.trace, demand.trace.calls
    windows = route_windows(play_of(demand, route), demand) if windows is None else windows
    call, tokens = windows["call"].to_numpy(), windows["tokens"].to_numpy(float)
    written = tokens * windows["write_chance"].to_numpy()
    read, written, long = (
        np.bincount(call, each, len(calls))
        for each in (tokens - written, written, written * windows["long"].to_numpy())
    )
    _add_unlogged(demand, route, read, written, long)
    # A cache that matches any prefix has no writes to bill.
    pays = trace.per_call(rule.caches != "any prefix" for rule in route.rules)
    factor, added, margin = trace.per_call(
        (one.token_factor, one.added_tokens, one.price_factor) for one in route.behaviours
    ).T
    bill = bill_of(calls, read, written * pays, long * pays, calls["input_tokens"] * factor + added)
    usd = priced(trace, bill, route.rates)
    columns = {"calls": np.ones(len(calls))} | dict(zip(TOKEN_COLUMNS, bill, strict=False))
    columns |= {name: amount * margin for name, amount in zip(USD_COLUMNS, usd, strict=True)}
    weighed = calls["weight"] > 0
    costs = pd.DataFrame(
        {name: demand.by_line(np.where(weighed, each, 0)) for name, each in columns.items()}, demand.lines
    )
    return costs.assign(total_usd=costs[USD_COLUMNS].sum(axis=1, skipna=False))


def _add_unlogged(demand: Demand, route: RouteModel, read: Array, written: Array, long: Array) -> None:
    """Calls without a prompt keep their logged counts, changed as the route changes those of the calls like them."""
    calls = demand.trace.calls
    unlogged, line = calls["end"] == 0, demand.line_of[calls["group"]]
    if not unlogged.any():
        return
    names = ("cache_read_tokens", "cache_write_tokens", "long_write_tokens")
    logged_read, logged_written, logged_long = (np.nan_to_num(calls[name]) for name in names)
    models = demand.lines.codes[1][line]
    for own in np.unique(line[unlogged]):
        chosen = unlogged & (line == own)
        like = ~unlogged & (line == own)
        like = like if like.any() else ~unlogged & (models == models[chosen][0])
        # Where the log's own route cached nothing, they are taken to cache as much of their input as the others.
        counts = (
            (logged_read, logged_read + logged_written)
            if logged_read[like].any() or not like.any()
            else [np.nan_to_num(calls["input_tokens"])] * 2
        )
        reads, stored = (
            logged[chosen] * (modelled[like].sum() / logged[like].sum() if logged[like].any() else 1)
            for logged, modelled in zip(counts, (read, read + written), strict=True)
        )
        if route.unlogged_read_share is not None:
            reads, stored = logged_read[chosen] * route.unlogged_read_share, (logged_read + logged_written)[chosen]
        long_share = long[like].sum() / written[like].sum() if written[like].any() else logged_long[chosen].any()
        stored = np.minimum(stored, np.nan_to_num(calls["input_tokens"][chosen]))
        read[chosen] = np.minimum(reads, stored)
        written[chosen] = stored - read[chosen]
        long[chosen] = written[chosen] * long_share
