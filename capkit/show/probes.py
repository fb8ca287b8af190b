"""The probe notebook's own sentences and tables."""

from collections import Counter
from html import escape
from typing import Any

import pandas as pd

from capkit.findings import CODES
from capkit.groups import grouped
from capkit.notebook import rerun_advice, setting_advice
from capkit.probes.analysis import Probed
from capkit.probes.differences import Followed
from capkit.probes.matrix import CAPABILITIES, STATES, WORKING
from capkit.probes.sending import SAMPLE, ProbeRun
from capkit.show import page
from capkit.text import counted, listed, usd

_COLOURS = dict(zip(STATES, ("#f5c6ae", "#fbe9bd", "#eceef1", "#cfe8d5"), strict=True))
_NAMED_LOSSES = 3
_MOST_COLUMNS = 4  # of the matrix in one table: more leave no room for their evidence
_STAND_IN = (
    "Simulated provider: capkit's recording upstream stood in for {}. What the gateway does to requests and "
    "responses is measured exactly; token counts and costs are the simulation's estimates."
)


def verdict(probed: Probed) -> None:
    """The first screen: what each route loses, what that costs, and what to do next."""
    run, manifest = probed.run, probed.run.manifest
    baseline, *routes = manifest.routes
    sentences = [] if manifest.complete else ["This run is incomplete: the spending cap or an outage kept calls out."]
    figures: dict[str, str] = {}
    table = None
    if len(routes) == 1:
        own = probed.matrix[probed.matrix["route"] == routes[0]]
        # A capability's worst cell decides.
        states = Counter(own.groupby("capability")["state"].agg(lambda states: min(states, key=STATES.index)))
        sentences.append(_verdict(probed, routes[0], states))
        figures = {f"cells {state} on {routes[0]}": str((own["state"] == state).sum()) for state in STATES}
        figures |= {f"{name} on {routes[0]}, estimated": cost for name, cost in _extra_cost(probed, routes[0]).items()}
    elif routes:
        losing = sum(bool(_losses(probed, route)) for route in routes)
        sentences.append(f"Of {len(routes)} routes compared with {baseline}, {losing} showed a loss.")
        table = page.Markup(page.table_markup(pd.DataFrame([_line(probed, route) for route in routes])))
    figures["spent on probes"] = usd(0 if probed.simulated else probed.spent_usd)
    all_simulated = all(route.simulated for route in manifest.routes.values())
    origin = f"{_STAND_IN.format(baseline)} {run.origin}" if probed.simulated and not all_simulated else run.origin
    page.answer(" ".join(sentences), figures, probed.findings, _next_steps(probed), all_simulated, origin, table)


def _losses(probed: Probed, route: str) -> list[str]:
    losses = [finding for finding in probed.findings if finding.route == route and finding.severity == "loss"]
    lost = list(dict.fromkeys(CODES[finding.code].loses for finding in losses))
    if len(lost) > _NAMED_LOSSES:
        lost[_NAMED_LOSSES - 1 :] = [f"has {len(lost) - _NAMED_LOSSES + 1} other kinds of loss"]
    return lost


def _verdict(probed: Probed, route: str, states: Counter[str]) -> str:
    working = f"{states['working']} of {states.total()} capabilities are shown to work"
    lost = _losses(probed, route)
    return f"Route {route} {listed(lost)}. {working}." if lost else f"No loss was found on {route}: {working}."


def _line(probed: Probed, route: str) -> dict[str, object]:
    cells = Counter(probed.matrix.loc[probed.matrix["route"] == route, "state"])
    counts = {f"cells {state}": cells[state] for state in STATES}
    return {
        "route": route,
        "losses": "; ".join(_losses(probed, route)) or "none",
        **counts,
        **_extra_cost(probed, route),
    }


def _extra_cost(probed: Probed, route: str) -> dict[str, str]:
    figures = probed.routes[route]
    if not probed.sample.study:
        return {}
    if probed.sample.study.model.demand.production.calls_per_day:
        return {"extra a month": usd(figures.get("monthly_gap_usd"))}
    gap_usd = None if _loses_lifetime(probed, route) else figures.get("gap_usd_per_1000_calls")
    return {"extra per 1,000 calls": usd(gap_usd)}


def _loses_lifetime(probed: Probed, route: str) -> bool:
    """What a shorter lifetime costs depends on the pauses between calls, so it needs a volume."""
    arrivals = probed.sample.arrivals
    lost = arrivals["lost"] & (arrivals["route"] == route) & (arrivals["capability"] == "cache_ttl_1h")
    return bool(lost.any()) and probed.routes[route].get("monthly_gap_usd") is None


def _next_steps(probed: Probed) -> list[str]:
    manifest, again = probed.run.manifest, rerun_advice("probe", probed.path)
    steps = (
        [] if manifest.complete else [f"To finish, raise `max_usd` under `[replay]` or fix the route, then {again}."]
    )
    steps += dict.fromkeys(finding.remedy for finding in page.most_important(probed.findings, 2) if finding.remedy)
    if all(route.simulated for route in manifest.routes.values()):
        steps.append("Add your routes to `capkit.toml`. If you run the gateway yourself, set `upstream_port` too.")
    elif manifest.method == "live":
        steps.append("If you can run this gateway yourself, set `upstream_port`: the wire test is exact and free.")
    if manifest.method == "wire" and not probed.sample.study:
        steps.append(
            f"To see which losses touch your own requests and what they cost, {setting_advice('sample', 's.jsonl')}."
        )
    if any(_loses_lifetime(probed, route) for route in manifest.routes):
        steps.append(f"To price the lifetime, put `calls_per_day` under `[traffic]`, then {again}. That sends nothing.")
    return [*steps, "After each gateway upgrade, probe again and run `capkit compare OLD_RUN NEW_RUN`."]


def matrix(cells: pd.DataFrame, baseline: str) -> None:
    """Any rows of the matrix as a coloured table. The level is written out, so nothing depends on colour."""
    measured: list[Any] = list(cells.dropna(subset="stream").itertuples())
    columns = list(dict.fromkeys((cell.route, cell.api, cell.model) for cell in measured))
    for start in range(0, len(columns), _MOST_COLUMNS):
        _table(measured, columns[start : start + _MOST_COLUMNS], baseline, len(columns) > _MOST_COLUMNS)
    if unseen := [f"`{name}`" for name in cells.loc[cells["stream"].isna(), "capability"].unique()]:
        page.say(f"Not verified, since only the wire test can show them: {', '.join(unseen)}.")


def _table(measured: list[Any], columns: list[tuple[str, str, str]], baseline: str, brief: bool) -> None:
    """These columns of the matrix. If `brief`, a cell that works comes without its evidence."""
    heads = "".join(
        f'<th>{escape(route)}<br><span class="aside">{api} API, {escape(model)}</span></th>'
        for route, api, model in columns
    )
    rows = []
    for group, in_group in grouped(measured, lambda cell: cell.group).items():
        rows.append(
            f'<tr><th colspan="{len(columns) + 1}" style="padding-top:1em;text-align:left">{escape(group)}</th></tr>'
        )
        for name, own in grouped(in_group, lambda cell: cell.capability).items():
            by_column = grouped(own, lambda cell: (cell.route, cell.api, cell.model))
            entries = "".join(
                _entry(by_column.get(one, []), f"{one[0]}, {one[2]}", brief or one[0] == baseline) for one in columns
            )
            title = f'{escape(CAPABILITIES[name].title)} <code class="aside">{name}</code>'
            rows.append(f'<tr><td style="text-align:left;min-width:11em">{title}</td>{entries}</tr>')
    head = f"<thead><tr><th>capability</th>{heads}</tr></thead>"
    page.html(f'<div class="scroll"><table>{head}<tbody>{"".join(rows)}</tbody></table></div>')


def _entry(cells: list[Any], column: str, brief: bool) -> str:
    """Streamed and unstreamed calls share a line unless they differ."""
    apart = len({(cell.level, cell.severity) for cell in cells}) > 1
    lines = []
    for cell in cells if apart else cells[:1]:
        how = ("streamed: " if cell.stream else "unstreamed: ") if apart else ""
        mark = f", {cell.state}" if cell.severity else ""
        quiet = brief and cell.level in WORKING
        evidence = "" if quiet else f' <span style="font-size:12px">{escape(cell.evidence.replace("`", ""))}</span>'
        lines.append(f"{how}<b>{cell.level.replace('_', ' ')}{mark}</b>{evidence}")
    colour = _COLOURS[min((cell.state for cell in cells), key=STATES.index, default="not verified")]
    look = f"background:{colour};color:#1f2937;border:1px solid #fff;text-align:left;overflow-wrap:anywhere"
    return f'<td style="{look}"><div title="{escape(column)}" style="min-width:7em">{"<br>".join(lines)}</div></td>'


def sample_losses(sent: ProbeRun, followed: Followed, losses: pd.DataFrame) -> None:
    """A table of what the user's own rows lose, with how many rows that is and which were left out."""
    if (run := sent.stages.get(SAMPLE)) is None:
        if sent.manifest.method == "live":
            return page.say("Live probes send none of your requests. `replay.ipynb` sends them to a hosted gateway.")
        return page.say(f"No sample was named. To follow your own requests, {setting_advice('sample', 's.jsonl')}.")
    touched = followed.arrivals.query("lost")["row"].nunique()
    page.say(
        f"{touched:,} of {counted(len(run.rows), 'row')} lost something below on the way to the provider.",
        *(f"{counted(count, 'row')} left out: {why}." for why, count in run.skipped.items()),
        *(
            f"Not the gateway's doing: capkit could not write `{path}` for `{route}` in {counted(count, 'row')}."
            for route, paths in run.not_carried.items()
            for path, count in paths.items()
        ),
    )
    page.table(losses)


def sample_costs(followed: Followed, totals: pd.DataFrame) -> None:
    """A table of what the provider would bill for the requests as they arrived, and what it rests on."""
    if followed.study:
        model = followed.study.model
        page.say(
            model.demand.notes[0],
            "These are the simulated provider's bills for the requests as they arrived, so a gateway that hides its "
            "counters cannot hide a cost. Tokens are estimates: confirm a large figure with `replay.ipynb`. "
            f"By workload, {model.period}:",
        )
        page.table(totals)


def differences(sent: ProbeRun, lines: pd.DataFrame) -> None:
    """Some lines of the probes' or the sample's differences."""
    if sent.manifest.method == "live":
        return page.say("Live probes see one side of each call, so there is no exact difference to show.")
    page.say(
        f"Over {'your rows' if SAMPLE in sent.stages else 'the probes'}, {counted(len(lines), 'difference')}. "
        "`differences.csv` lists them all, with the reason for each harmless one."
    )
    page.table(lines[["route", "side", "severity", "verdict", "field", "note", "values", "count", "of"]], missing="")


def provenance(probed: Probed) -> None:
    """Where the matrix comes from."""
    manifest = probed.run.manifest
    facts = {"Run": f"{probed.path.name}, begun {manifest.created}"}
    facts["Method"] = "the wire test" if manifest.method == "wire" else "live probes"
    facts |= page.route_facts(manifest.routes)
    facts["Models"] = ", ".join(manifest.models)
    if sample := probed.run.stages.get(SAMPLE):
        facts |= {name: fact for name, fact in page.run_facts(sample).items() if name in ("Sample", "Prices")}
    page.provenance(facts)
