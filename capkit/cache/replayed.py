"""A run's successful calls, as the cache analysis sees them."""

from collections import defaultdict

from capkit.apis.caching import cache_rule, upstream_host
from capkit.apis.prompt import prompt_blocks
from capkit.apis.requests import Body, model_of
from capkit.apis.usage import charged_usd
from capkit.cache.breaks import Break, BreakFinder
from capkit.cache.calls import Ask, Seen, note_warmth, read_ask, rule_for
from capkit.cache.prompts import Prompt, drop_idle_points, read_prompt
from capkit.config.costs import Traffic
from capkit.logs.names import shown_model
from capkit.runs import Call, Run

Sources = dict[int, Call]  # by the id() of a Seen


def observe(run: Run, traffic: Traffic) -> tuple[dict[str, list[Seen]], Sources]:
    """Each route's successful calls in order of time, and the call that each was made from."""
    calls = _answered(run)
    models = {call.row.id: call.model for call in reversed(calls) if call.route == run.baseline}
    models = {row.id: models.get(row.id) or model_of(row.request) for row in run.rows}
    prompts, changes = _read_prompts(run, models)

    # An alias says nothing of the model behind it, but the answer may.
    answered_by = {models[call.row.id]: model_of(call.body or {}) for call in calls if call.route == run.baseline}
    evidence = defaultdict(list)
    for call in calls:
        if call.route == run.baseline or run.plan.recorded:
            evidence[models[call.row.id]].append((prompts[call.row.id, ""], call.usage))
    rules = {
        model: rule_for(
            model if cache_rule(model).automatic is not None else answered_by.get(model), evidence[model], traffic
        )
        for model in set(models.values())
    }

    position = {row.id: index for index, row in enumerate(run.rows)}
    by_route: dict[str, list[Seen]] = {name: [] for name in run.routes}
    sources: Sources = {}
    asks: dict[tuple[str, str], Ask] = {}
    baselines: dict[tuple[str, int], Seen] = {}
    carried: dict[object, bool] = {}
    for call in sorted(calls, key=lambda call: (call.route != run.baseline, call.repeat)):
        row, model = call.row, models[call.row.id]
        key = (row.id, call.route if call.route in row.requests else "")
        prompt = prompts[key]
        if key not in asks:
            asks[key] = read_ask(prompt, rules[model], call.usage)
        ask = asks[key]
        seen = Seen(
            id=row.id,
            row=position[row.id],
            route=call.route,
            model=shown_model(model),
            workload=row.workload,
            stream=call.stream,
            usage=call.usage,
            prompt=prompt,
            ask=ask,
            rates=run.prices.get(call.route, {}).get(call.model or ""),
            charged_usd=charged_usd(call.usage, call.headers),
            time_s=call.started_s,
            ttft_s=call.ttft_s,
            sitting=call.sitting,
            repeat=call.repeat > 0,
            shares_cache=not call.tagged,
            upstream=upstream_host(call.body, call.headers),
            change=None if call.repeat else changes[row.id],
            baseline=baselines.get((row.id, call.repeat)),
        )
        if call.api != row.api and not key[1] and ask.way == "marker" and not ask.rule.automatic:
            seen.uncarried = not _markers_carried(run, call, prompt, carried)
        if call.route == run.baseline:
            baselines[row.id, call.repeat] = seen
        by_route[call.route].append(seen)
        sources[id(seen)] = call
    for found in by_route.values():
        found.sort(key=lambda seen: (seen.sitting, seen.time_s or 0))
        note_warmth(found)
    return by_route, sources


def _answered(run: Run) -> list[Call]:
    """The successful calls, less repeats that a response cache answered with a copy of the first call's usage."""
    copies = {
        again.key
        for route in run.routes
        for first, again in run.repeats(route)
        if again.usage.input_tokens == 0 or (again.body == first.body and not again.usage.cache_read_tokens)
    }
    return [call for call in run.calls if not call.error and call.key not in copies]


def _read_prompts(
    run: Run, models: dict[str, str | None]
) -> tuple[dict[tuple[str, str], Prompt], dict[str, Break | None]]:
    """Every prompt by row id and route ("" for the row's own request), and how each row broke its predecessor's."""
    prompts, changes, finder = {}, {}, BreakFinder()
    apis = {(call.row.id, call.route): call.api for call in run.calls if call.row.requests}
    for row in run.rows:
        model = models[row.id]
        bodies: dict[str, Body] = {"": row.request, **row.requests}
        for route, body in bodies.items():
            blocks = prompt_blocks(apis.get((row.id, route), row.api), body)
            prompts[row.id, route] = read_prompt(body, blocks, model)
            if not route:
                changes[row.id] = finder.add((row.workload, model), row.conversation, body, blocks)
    drop_idle_points(list(prompts.values()))
    return prompts, changes


def _markers_carried(run: Run, call: Call, prompt: Prompt, known: dict[object, bool]) -> bool:
    """Whether capkit's own translation kept a request's markers. One look serves all requests marked alike."""
    marks = tuple([ttl_s for ttl_s in prompt.points[2::3] if ttl_s > 0])
    key = (call.route, call.row.api, call.row.workload, marks)
    if run.plan.recorded:
        return True
    if key not in known:
        known[key] = tuple([b.ttl_s for b in prompt_blocks(call.api, run.sent(call)) if b.ttl_s]) == marks
    return known[key]
