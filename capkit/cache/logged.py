"""A production log's successful calls, as the cache analysis sees them."""

from array import array
from collections import Counter, defaultdict
from typing import NamedTuple

from capkit.apis.caching import cache_rule, upstream_host
from capkit.apis.prompt import prompt_blocks
from capkit.apis.requests import is_streamed
from capkit.cache.breaks import BreakFinder
from capkit.cache.calls import Ask, Seen, note_warmth, read_ask, rule_for
from capkit.cache.prompts import Prompt, drop_idle_points, read_prompt
from capkit.config import Config
from capkit.config.costs import Traffic
from capkit.errors import CapkitError
from capkit.files import StrPath
from capkit.groups import grouped
from capkit.logs import read_logs
from capkit.logs.names import shareable_label, shown_model
from capkit.prices import freeze_prices

MAX_CALLS = 2_000_000  # about 2.5 KB of memory each


class Observed(NamedTuple):
    """A log's calls by route, which here is a host, an API and a model."""

    by_route: dict[str, list[Seen]]
    weights: list[float]  # by `Seen.row`; above 1 only where the log is itself a sample
    errors: Counter[str]  # by route
    left_out: Counter[str]  # by reason
    simulated: bool


def observe_log(log: StrPath | list[StrPath], config: Config) -> Observed:
    """Read a log once, keeping digests and counts but no prompt."""
    calls: list[Seen] = []
    weights: list[float] = []
    origins: list[tuple[str | None, str]] = []
    errors: Counter[str] = Counter()
    left_out: Counter[str] = Counter()
    finder, simulated, unasked = BreakFinder(), False, Ask(None, cache_rule(None), [], [], [])
    known: dict[tuple[str | None, str], tuple[str | None, str]] = {}
    for entry in read_logs(log, on_skip=lambda reason, where: left_out.update([reason])):
        model = entry.model or ""
        parts = (entry.host and shareable_label("host", entry.host), entry.api, shown_model(model))
        route = " ".join(filter(None, parts))
        simulated = simulated or entry.simulated
        if entry.failed or entry.response_cached:
            errors[route] += entry.failed
            left_out["failed" if entry.failed else "answered by a response cache"] += 1
            continue
        if len(calls) == MAX_CALLS:
            raise CapkitError(f"{entry.where}: the log holds more than {MAX_CALLS:,} calls. Use fewer days of it.")
        prompt, change = Prompt(array("q")), None
        if entry.request and entry.api and not entry.problem:
            blocks = prompt_blocks(entry.api, entry.request)
            prompt = read_prompt(entry.request, blocks, model)
            change = finder.add((route, entry.workload), entry.conversation, entry.request, blocks)
        calls.append(
            Seen(
                id=entry.id,
                row=len(calls),
                route=route,
                model=shown_model(model),
                workload=entry.workload,
                stream=is_streamed(entry.request or {}),
                usage=entry.usage,
                prompt=prompt,
                ask=unasked,
                charged_usd=entry.cost_usd or entry.usage.reported_cost_usd,
                time_s=entry.timestamp_s,
                ttft_s=entry.ttft_s,
                upstream=upstream_host(entry.response, {}),
                change=change,
            )
        )
        weights.append(entry.weight)
        origins.append(known.setdefault((entry.host, model), (entry.host, model)))
    if not any(call.usage.input_tokens for call in calls):
        raise CapkitError(
            f"{log}: no successful call in it has token counts, so nothing shows what was cached. Export the log with "
            "its responses or their usage, or replay a sample of it with replay.ipynb."
        )

    drop_idle_points([call.prompt for call in calls])
    evidence = defaultdict(list)
    for call, (_, model) in zip(calls, origins, strict=True):
        evidence[model].append((call.prompt, call.usage))
    rules = {model: rule_for(model, found, config.traffic or Traffic()) for model, found in evidence.items()}
    models = {model: model for model in rules if model or len(rules) == 1}
    prices = {host: freeze_prices(config, {"": models}, {"": host})[""] for host in {host for host, _ in known}}
    for call, (host, model) in zip(calls, origins, strict=True):
        call.ask, call.rates = read_ask(call.prompt, rules[model], call.usage), prices[host].get(model)

    by_route = grouped(calls, lambda call: call.route)
    for route, found in by_route.items():
        # Times that only some calls have cannot put the others in order.
        if any(call.time_s is None for call in found):
            timed = [call for call in found if call.time_s is not None]
            if len(timed) >= 0.9 * len(found):
                left_out["without a time"] += len(found) - len(timed)
                found = timed
            else:
                for call in timed:
                    call.time_s = None
        by_route[route] = sorted(found, key=lambda call: call.time_s or 0)
        note_warmth(by_route[route])
    return Observed(dict(sorted(by_route.items())), weights, errors, left_out, simulated)
