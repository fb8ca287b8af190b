"""Tables of what was asked and what was delivered. They hold counts and places, never prompt text."""

from collections import Counter
from collections.abc import Mapping

import pandas as pd

from capkit.apis.usage import cached_share
from capkit.cache.calls import Seen, first_pass
from capkit.cache.outcomes import CHANGED, FAILURES, READ, is_best_effort
from capkit.groups import grouped

CallsByRoute = Mapping[str, list[Seen]]


def delivery_table(by_route: CallsByRoute) -> pd.DataFrame:
    """Requested against delivered, for each route, model, workload and way of streaming."""
    rows = []
    for route, calls in by_route.items():
        groups = grouped(first_pass(calls), lambda call: (call.model, call.workload, call.stream))
        for (model, workload, stream), group in sorted(groups.items()):
            outcomes = Counter(call.outcome for call in group)
            rows.append(
                {
                    "route": route,
                    "model": model,
                    "workload": workload,
                    "streamed": stream,
                    "calls": len(group),
                    "asked": sum(bool(call.ask.way) for call in group),
                    "how": ", ".join(sorted({_way(call) for call in group if call.ask.way})),
                    "cached_share": cached_share(call.usage for call in group),
                    "what_happened": "; ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common()),
                }
            )
    return pd.DataFrame(rows)


def break_table(by_route: CallsByRoute) -> pd.DataFrame:
    """Why calls missed: where our prompt changed and how, what expired, and what is left to the route."""
    counts: Counter[tuple[str, ...]] = Counter()
    for route, calls in by_route.items():
        for call in first_pass(calls):
            if call.outcome == CHANGED and call.change:
                counts[route, call.workload, "our prompt changed", *call.change[:3]] += 1
            elif call.outcome in FAILURES and call.warm_size:
                counts[route, call.workload, _cause(call), "", "", ""] += 1
            elif call.expired and call.outcome != READ:
                counts[route, call.workload, "expired", "", "", ""] += 1
    columns = ["route", "workload", "cause", "segment", "block", "likely_kind", "calls"]
    return pd.DataFrame([(*key, count) for key, count in counts.most_common()], columns=columns)


def _cause(call: Seen) -> str:
    """What is left to blame for a miss on an unchanged prefix."""
    if call.time_s is None and not call.baseline:
        return "the route, or expiry (there are no times)"
    return "the route, or a best-effort cache" if is_best_effort(call) else "the route (the same prefix still missed)"


def _way(call: Seen) -> str:
    return f"{call.ask.way}, long-lived" if call.ask.long_size else str(call.ask.way)
