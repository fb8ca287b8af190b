"""The probe notebook's sentences and tables."""

from collections import Counter, defaultdict
from html import escape

import pandas as pd

from capkit.frames import call_stats, calls_frame
from capkit.probes.analysis import Probed
from capkit.probes.capabilities import CAPABILITIES
from capkit.probes.records import WORKING, Cell
from capkit.show import page
from capkit.text import counted, usd

_GOOD, _PARTLY, _LOST, _UNKNOWN = "#cfe8d5", "#fbe9bd", "#f5c6ae", "#eceef1"
_STATES = ("lost", "to review", "not verified", "working")  # a capability's worst cell decides
_STAND_IN = (
    "Simulated provider: capkit's recording upstream stood in for {}. What the gateway does to requests and "
    "responses is measured exactly; token counts and costs are the simulation's estimates."
)


def _state(cell: Cell) -> str:
    if cell.severity:
        return "lost" if cell.severity == "loss" else "to review"
    return "working" if cell.level in WORKING else "not verified"


def _states(probed: Probed, route: str) -> Counter[str]:
    worst: dict[str, str] = {}
    for cell in probed.cells:
        if cell.route == route:
            worst[cell.capability] = min(worst.get(cell.capability, "working"), _state(cell), key=_STATES.index)
    return Counter(worst.values())


def answer(probed: Probed) -> None:
    """The first screen."""
    manifest = probed.manifest
    baseline, *routes = manifest.routes
    real = not all(route.simulated for route in manifest.routes.values())
    if probed.simulated and real:
        page.html(f'<p class="simulated">{escape(_STAND_IN.format(baseline))}</p>')
    sentences = []
    figures: dict[str, str] = {}
    for route in routes:
        states = _states(probed, route)
        total = states.total()
        sentences.append(
            f"The route {route} loses {states['lost']} of {total} capabilities, and keeps {states['working']}."
            if states["lost"]
            else f"No loss was found on {route}: {states['working']} of {total} capabilities are shown to work."
        )
        shown = _STATES if len(routes) == 1 else _STATES[:1]
        figures |= {f"{state} on {route}": str(states[state]) for state in shown}
        if probed.sample:
            figures |= _extra_cost(probed, route)
    figures["spent on probes"] = usd(0 if probed.simulated else probed.spent_usd)
    if not manifest.complete:
        sentences.insert(0, "The spending cap stopped this run, so it is incomplete.")
    page.answer(" ".join(sentences), figures, probed.findings, _next_steps(probed), probed.simulated and not real)


def _extra_cost(probed: Probed, route: str) -> dict[str, str]:
    figures = probed.routes[route]
    if figures.get("monthly_gap_usd") is not None:
        return {f"extra a month on {route}, estimated": usd(figures["monthly_gap_usd"])}
    gap_usd = None if _loses_lifetime(probed, route) else figures.get("gap_usd_per_1000_calls")
    return {f"extra per 1,000 calls on {route}, estimated": usd(gap_usd)}


def _loses_lifetime(probed: Probed, route: str) -> bool:
    """What a shorter lifetime costs depends on the pauses between calls, so it needs a volume."""
    tally = probed.sample.tallies.get((route, "cache_ttl_1h")) if probed.sample else None
    return bool(tally and tally.lost) and probed.routes[route].get("monthly_gap_usd") is None


def _next_steps(probed: Probed) -> list[str]:
    manifest, steps = probed.manifest, []
    if not manifest.complete:
        steps.append("Raise `max_usd` under [replay], and run again with this `run_dir`.")
    if all(route.simulated for route in manifest.routes.values()):
        steps.append("Add your routes to `capkit.toml`. If you run the gateway yourself, set `upstream_port` too.")
    elif manifest.method == "live":
        steps.append("If you can run this gateway yourself, set `upstream_port`: the wire test is exact and free.")
    if manifest.method == "wire" and not probed.sample:
        steps.append("Pass `-p sample FILE` to see which losses touch your own requests, and what they would cost.")
    if any(_loses_lifetime(probed, route) for route in manifest.routes):
        steps.append("Add `calls_per_day` under [traffic] and run again with this `run_dir`, to price the lifetime.")
    if any(finding.severity == "loss" for finding in probed.findings):
        steps.append("Take the losses that matter to the gateway's owner, or try its endpoint for the provider's API.")
    return [*steps, "After each gateway upgrade, probe again and run `capkit compare OLD_RUN NEW_RUN`."]


def matrix(probed: Probed) -> None:
    """The matrix as a coloured table. The level is written out, so nothing depends on colour."""
    manifest = probed.manifest
    baseline, *routes = manifest.routes
    columns = [(route, model) for model in manifest.models for route in (baseline, *routes)]
    cells: dict[str, dict[tuple[str, str], list[Cell]]] = defaultdict(lambda: defaultdict(list))
    for cell in probed.cells:
        if cell.stream is not None:
            cells[cell.capability][cell.route, cell.model].append(cell)
    heads = [
        f'<th>{escape(route)}<br><span class="aside">{manifest.routes[route].api} API, {escape(model)}</span></th>'
        for route, model in columns
    ]
    rows, group = [], None
    for name, by_column in cells.items():
        capability = CAPABILITIES[name]
        if capability.group != group:
            group = capability.group
            rows.append(f'<tr><th colspan="{len(columns) + 1}" style="padding-top:1em">{escape(group)}</th></tr>')
        entries = "".join(_entry(by_column[column], brief=column[0] == baseline) for column in columns)
        rows.append(f'<tr><td>{escape(capability.title)} <code class="aside">{name}</code></td>{entries}</tr>')
    head = f"<thead><tr><th>capability</th>{''.join(heads)}</tr></thead>"
    page.html(f'<div class="scroll"><table>{head}<tbody>{"".join(rows)}</tbody></table></div>')
    if unseen := list(dict.fromkeys(f"`{cell.capability}`" for cell in probed.cells if cell.stream is None)):
        page.say(f"Not verified, since only the wire test can show them: {', '.join(unseen)}.")


def _entry(cells: list[Cell], brief: bool) -> str:
    """Streamed and unstreamed calls share a line unless they differ."""
    apart = len({(cell.level, cell.severity) for cell in cells}) > 1
    lines = []
    for cell in cells if apart else cells[:1]:
        how = ("streamed: " if cell.stream else "unstreamed: ") if apart else ""
        mark = f", {_state(cell)}" if cell.severity else ""
        quiet = brief and cell.level in WORKING
        evidence = "" if quiet else f' <span style="font-size:12px">{escape(cell.evidence.replace("`", ""))}</span>'
        lines.append(f"{how}<b>{cell.level.replace('_', ' ')}{mark}</b>{evidence}")
    state = min(map(_state, cells), key=_STATES.index)
    colour = dict(zip(_STATES, (_LOST, _PARTLY, _UNKNOWN, _GOOD), strict=True))[state]
    return f'<td style="background:{colour};color:#1f2937;border:1px solid #fff">{"<br>".join(lines)}</td>'


def sample_losses(probed: Probed) -> None:
    """What the user's own rows ask for, and how often it fails to arrive."""
    sample = probed.sample
    if sample is None:
        if probed.manifest.method == "live":
            return page.say("Live probes send none of your requests. `replay.ipynb` sends them to a hosted gateway.")
        return page.say("No sample was named. Pass `-p sample FILE` to follow your own requests.")
    rows = [
        {"route": route, "capability": CAPABILITIES[name].title, "rows that use it": t.asked, "lost in": len(t.lost)}
        for (route, name), t in sample.tallies.items()
    ]
    hit = {call.row.id for tally in sample.tallies.values() for call in tally.lost}
    page.say(
        f"{len(hit):,} of {counted(len(sample.run.rows), 'row')} lost something below on the way to the provider.",
        *(f"{counted(count, 'row')} left out: {why}." for why, count in sample.run.skipped.items()),
        *(
            f"Not the gateway's doing: capkit could not write `{path}` for `{route}` in {counted(count, 'row')}."
            for route, paths in sample.run.not_carried.items()
            for path, count in paths.items()
        ),
    )
    if rows:
        page.table(pd.DataFrame(rows).sort_values(["route", "lost in"], ascending=[True, False], kind="stable"))


def sample_costs(probed: Probed) -> None:
    """What the provider would bill for the requests as they arrived."""
    if probed.sample is None:
        return
    frame = pd.DataFrame(probed.sample.study.workloads)
    shares = call_stats(calls_frame(probed.sample.study.run), ["route", "workload"])["cached_share"]
    frame = frame.join(shares, on=["route", "workload"])
    monthly = frame["monthly_usd"].notna().any()
    money = {"monthly_usd": "a month", "monthly_gap_usd": "extra a month"} if monthly else {}
    money = {"usd_per_1000_calls": "per 1,000 calls"} | money
    page.say(
        "These are the simulated provider's bills for the requests as they arrived, so a gateway that hides its "
        "counters cannot hide a cost. Tokens are estimated from length: confirm a large figure with `replay.ipynb`."
        + ("" if monthly else " Add [traffic] to the config for monthly figures.")
    )
    table = frame.sort_values("workload", kind="stable")[["workload", "route", "cached_share", *money]]
    page.table(table.rename(columns=money), {"cached_share": ".0%"} | dict.fromkeys(money.values(), usd))


def differences(probed: Probed) -> None:
    """The differ's lines for what was lost or changed, on the user's rows if there are any."""
    if probed.manifest.method == "live":
        return page.say("Live probes see one side of each call, so there is no exact difference to show.")
    diffs = probed.sample.diffs if probed.sample else probed.diffs
    shown = diffs[diffs["verdict"].isin(["lost", "changed"])]
    page.say(
        f"Over {'your rows' if probed.sample else 'the probes'}, {counted(len(shown), 'path')} lost or changed. "
        f"Another {len(diffs) - len(shown):,} were only moved or added; `differences.csv` lists them all."
    )
    page.table(shown[["route", "side", "verdict", "path", "note", "values", "count", "of"]], missing="")


def provenance(probed: Probed) -> None:
    """Where the matrix comes from."""
    manifest = probed.manifest
    facts = {"Run": f"{probed.path.name}, begun {manifest.created}"}
    facts["Method"] = "the wire test" if manifest.method == "wire" else "live probes"
    facts |= page.route_facts(manifest.routes)
    facts["Models"] = ", ".join(manifest.models)
    if probed.sample:
        sample_facts = page.run_facts(probed.sample.run)
        facts |= {name: sample_facts[name] for name in ("Sample", "Prices")}
    page.provenance(facts)
