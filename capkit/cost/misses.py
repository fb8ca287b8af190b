"""What calls that were logged with usage alone paid for each cause of a miss, and what such a log leaves unknown."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from capkit.apis.usage import TEMPLATE_TOKENS
from capkit.cost.fixes import FEWEST_CALLS
from capkit.cost.inferred import CAUSES
from capkit.cost.logged import MATERIAL
from capkit.cost.model import usd_of
from capkit.cost.served import UNTIMED, Served, why_unclear
from capkit.findings import Finding, finding_in
from capkit.trace import Array

LOG_PROMPTS = "Log whole requests for a while, for instance through `capkit record`."


class Miss(Struct, frozen=True):
    """One cause of misses in one workload, over the logged calls. Every field is safe to share."""

    route: str
    workload: str
    cause: str
    calls: int
    tokens: int  # that were cached, where they might have been read
    monthly_usd: float | None  # what those cost beyond a read; None if the volume or a price is unknown
    usd_per_1000_calls: float | None  # the same, for each 1,000 calls of the whole log


def misses(served: Served) -> Iterator[Miss]:
    """Price each cause at the logged counts."""
    trace, demand, production = served.judged.evidence.trace, served.demand, served.demand.production
    if not served.inferred:
        return
    line_of = trace.per_call(demand.line_of)
    cached = np.zeros(len(line_of))
    for line, inferred in served.inferred.items():
        cached[line_of == line] = inferred.tokens.sum(axis=0)
    read = np.nan_to_num(trace.calls["cache_read_tokens"]) + cached
    all_read_usd = usd_of(trace, served.model.rates, read, 0 * read, 0 * read)
    weight = np.empty(len(cached))
    weight[demand.order] = demand.trace.calls["weight"]
    token_usd = weight * (served.logged.call_usd - all_read_usd) / cached.clip(min=1)
    for line, inferred in served.inferred.items():
        for cause, tokens in zip(CAUSES, inferred.tokens, strict=True):
            usd = float(token_usd[line_of == line][tokens > 0] @ tokens[tokens > 0])
            yield Miss(
                served.judged.route,
                demand.names[line][0],
                cause,
                int(np.count_nonzero(tokens)),
                int(tokens.sum(dtype=float)),
                round(usd, 2) if production.calls_per_day and not np.isnan(usd) else None,
                None if np.isnan(usd) else round(1000 * usd / production.period_calls, 4),
            )


def usage_findings(served: Served, causes: list[Miss]) -> Iterator[Finding]:
    """What the counters of workloads without prompts show to be wrong, and what they cannot show."""
    judged, demand, fits = served.judged, served.demand, served.fits_its_bill()
    calls, rule = judged.evidence.trace.calls, judged.evidence.trace.rules[0]
    limits: dict[str, list[int]] = {}
    for line in np.flatnonzero(served.unprompted).tolist():
        groups, workload = np.flatnonzero(demand.line_of == line).tolist(), demand.names[line][0]
        own = judged.calls_of(groups)
        large = own & (calls["input_tokens"] >= rule.min_tokens)
        unclear, inferred = why_unclear(judged, groups), served.inferred.get(line)
        cached = np.fmax(calls["cache_read_tokens"], calls["cache_write_tokens"])[own]
        if large.any() and unclear and unclear != UNTIMED:
            yield _finding(served, line, "cache_unreported", f"{unclear}.", large)
        elif large.sum() >= FEWEST_CALLS and not (cached > TEMPLATE_TOKENS).any():
            doubt = "changes their start" if rule.automatic else "drops their markers, if they have any"
            message = (
                "These prompts are long enough to cache, and no cached token was logged. Usage alone cannot show "
                f"whether they repeat, or whether the route {doubt}."
            )
            code = "cache_never_read" if rule.automatic else "cache_not_asked"
            yield _finding(served, line, code, message, large)
        for miss in causes:
            usd = (miss.usd_per_1000_calls or 0) * demand.production.period_calls / 1000
            if (
                inferred
                and (miss.workload, miss.cause) == (workload, "rebuilt")
                and usd > MATERIAL * served.billed[line]
            ):
                message = (
                    "Turns of a conversation cached their prefix again while its entry should have been alive. Usage "
                    "alone cannot show whether the prompt changed, the route lost the entry or the provider evicted it."
                )
                showing = np.zeros(len(own), bool)
                showing[own] = inferred.tokens[CAUSES.index("rebuilt")] > 0
                yield _finding(served, line, "cache_partial", message, showing).costing(miss.monthly_usd)
        message = (
            "These calls were logged with usage alone, which cannot show what they asked for, whether the route "
            "delivered it, or where a marker belongs."
        )
        if unclear:
            message += f" {unclear}."
        elif inferred and not inferred.has_conversations:
            message += " They name no conversation, so a turn that missed counts as a first use."
        if inferred and not fits[line]:
            message += " The cache model does not reproduce their bill, so no fix is priced."
        limits.setdefault(message, []).append(line)
    for message, lines in limits.items():
        count, workloads = int(np.isin(demand.line, lines).sum()), tuple(demand.names[line][0] for line in lines)
        yield Finding(
            "prompts_unrecorded",
            judged.route,
            "info",
            message,
            count,
            len(calls),
            remedy=LOG_PROMPTS,
            workloads=workloads,
        )


def _finding(served: Served, line: int, code: str, message: str, showing: Array) -> Finding:
    judged, demand = served.judged, served.demand
    more = {"count": int(showing.sum()), "of": int((demand.line == line).sum()), "workloads": (demand.names[line][0],)}
    return finding_in(code, judged.route, "review", message, judged.ids[showing].tolist(), remedy=LOG_PROMPTS, **more)
