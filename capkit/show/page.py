"""The parts that every notebook's page is made of."""

import platform
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from html import escape, unescape
from importlib.metadata import version
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from IPython.display import DisplayHandle, display

from capkit import notebook
from capkit.findings import Finding, rank
from capkit.text import counted, usd

if TYPE_CHECKING:
    import pandas as pd

    from capkit.runs import RouteInfo, Run

STYLE = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
MAX_TABLE_ROWS = 80
WAITING = "waiting"  # in the metadata of the place that is kept for the verdict, until it is filled
_LONG_CELL_CHARS = 28
_MOST_COLUMNS = 14  # that fit a laptop
_SIMULATED = "Simulated: capkit's sandbox stood in for a route. These figures say nothing about any real gateway."

Format = str | Callable[[Any], str]

# A column's name ends in its unit, which says how to show it.
_FORMATS: dict[str, Format] = {"_usd": usd, "share": ".1%", "chance": ".1%", "_rate": ".1%", "tokens": ",.0f"}
_top: list[DisplayHandle] = []  # the place that `start` keeps for the verdict


def start(name: str) -> None:
    """Start a notebook: refuse misspelt parameters, load the styles, and keep a place at the top for the verdict."""
    notebook.read_parameters(name)
    display({"text/html": f"<style>{STYLE}</style>"}, raw=True, metadata={"capkit": "style"})
    waiting = _bundle("<p>The verdict appears here once every cell has run.</p>")
    _top[:] = filter(None, [display(waiting, raw=True, display_id=True, metadata={"capkit": WAITING})])


def _bundle(markup: str) -> dict[str, str]:
    """JupyterLab is told not to read dollar signs as maths."""
    spaced = re.sub(r"</t[dh]>|</b>", "  ", re.sub(r"</(p|li|tr|h3)>|<br>", "\n", re.sub(r">\s*\n\s*<", "><", markup)))
    plain = unescape(re.sub(r"<[^>]*>", "", spaced)).strip()
    return {"text/html": f'<div class="capkit tex2jax_ignore mathjax_ignore">{markup}</div>', "text/plain": plain}


def html(markup: str) -> None:
    """Display markup whose text is already escaped."""
    display(_bundle(markup), raw=True)


def _text(value: object) -> str:
    """Escaped text, in which `this` is code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(str(value)))


def say(*paragraphs: str | None) -> None:
    """Display computed sentences."""
    if any(paragraphs):
        html("".join(f"<p>{_text(paragraph)}</p>" for paragraph in paragraphs if paragraph))


def answer(
    headline: str,
    figures: Mapping[str, str],
    findings: Iterable[Finding],
    next_steps: Sequence[str],
    simulated: bool,
    origin: str | None = None,
    overview: "Markup | None" = None,
    *,
    on_top: bool = True,
) -> None:
    """The first screen: the verdict, its figures, the three findings that matter most, and what to do next.

    It is marked up so that it also reads well without styles, which JupyterLab drops from an untrusted notebook.
    """
    parts = [f'<p class="simulated">{escape(_SIMULATED)}</p>'] if simulated else []
    parts.append(f'<p class="headline"><strong>{_text(headline)}</strong></p>')
    if origin:
        parts.append(f'<p class="aside">{_text(origin)}</p>')
    cards = "".join(f"<li><b>{escape(value)}</b> {escape(name)}</li>" for name, value in figures.items())
    parts += [overview or "", f'<ul class="figures">{cards}</ul>' * bool(cards)]
    if top := most_important(findings):
        items = "".join(f"<li>{_tag(f)} <b>{escape(f.route)}:</b> {_text(f.message)}{_cost(f)}</li>" for f in top)
        parts.append(f"<h3>What matters most</h3><ol>{items}</ol>")
    if next_steps:
        parts.append(f"<h3>What to do next</h3><ul>{''.join(f'<li>{_text(step)}</li>' for step in next_steps)}</ul>")
    if _top and on_top:
        _top[0].update(_bundle("".join(parts)), raw=True)
    else:
        html("".join(parts))


def most_important(findings: Iterable[Finding], count: int = 3) -> list[Finding]:
    """The highest-ranked findings that call for action, one of each kind on a route."""
    kinds: dict[tuple[str, str], Finding] = {}
    for finding in rank(findings):
        if finding.severity != "info":
            kinds.setdefault((finding.route, finding.code), finding)
    return list(kinds.values())[:count]


def _tag(finding: Finding) -> str:
    return f'<span class="tag {finding.severity}">{finding.severity}</span>'


def _cost(finding: Finding) -> str:
    return f" <b>{usd(finding.monthly_usd)} a month.</b>" if finding.monthly_usd else ""


def findings_table(findings: Iterable[Finding]) -> None:
    """Every finding, ranked, with its count, remedy and example rows."""
    import pandas as pd

    rows = []
    for finding in rank(findings):
        where = [
            f"Path: `{finding.path}`." if finding.path else "",
            "" if finding.stream is None else "Streamed calls." if finding.stream else "Unstreamed calls.",
            f"Workloads: {', '.join(finding.workloads[:8])}." if finding.workloads else "",
            f"Example rows: {', '.join(finding.examples)}." if finding.examples else "",
        ]
        remedy = f"<br><i>{_text(finding.remedy)}</i>" if finding.remedy else ""
        text = f"<code>{escape(finding.code)}</code><br>{_text(finding.message)}{_cost(finding)}{remedy}"
        aside = f'<br><span class="aside">{_text(" ".join(filter(None, where)))}</span>'
        count = "\N{NO-BREAK SPACE}of\N{NO-BREAK SPACE}".join(
            f"{n:,}" for n in (finding.count, finding.of) if n is not None
        )
        rows.append((Markup(_tag(finding)), finding.route, Markup(text + aside), count))
    if rows:
        table(pd.DataFrame(rows, columns=["severity", "route", "finding", "seen in"], dtype=object))
    else:
        say("There are no findings.")


class Markup(str):
    """A cell of a table whose text is already escaped."""


def table(frame: "pd.DataFrame", formats: Mapping[str, Format] | None = None, missing: str = "unknown") -> None:
    """Display a DataFrame, with its index if that is named. A format is a function or a spec such as ".1%"."""
    if not frame.empty:
        html(table_markup(frame, formats, missing))


def table_markup(
    frame: "pd.DataFrame", formats: Mapping[str, Format] | None = None, missing: str = "unknown", stacked: bool = False
) -> str:
    """A table. On a phone, or if `stacked`, each row becomes a card whose cells bear their column's name."""
    shown = frame.head(MAX_TABLE_ROWS).reset_index(drop=not any(frame.index.names))
    names = [" ".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name) for name in shown.columns]
    shown = shown.set_axis(range(len(names)), axis="columns")
    styler = shown.style.hide().set_uuid("")
    heads = []
    for at, name in enumerate(names):
        is_text = not all(isinstance(value, Real) and not isinstance(value, bool) for value in shown[at].dropna())
        by_unit = next((form for unit, form in _FORMATS.items() if name.endswith(unit) and not is_text), None)
        form = (formats or {}).get(name, by_unit)
        label = re.sub(r"_s$", " (s)", name.removesuffix("_usd")).replace("_", " ")
        cell = partial(_cell, is_text=is_text, label=label)
        styler.format(partial(cell, form=form), subset=[at], na_rep=cell(missing, None))
        heads.append(_cell(label, None, is_text))
    markup = styler.format_index(lambda at: heads[cast(int, at)], axis="columns").to_html(exclude_styles=True)
    more = f'<p class="aside">The first {MAX_TABLE_ROWS} of {counted(len(frame), "row")}.</p>'
    stacked = stacked or len(names) > _MOST_COLUMNS
    return f'<div class="scroll{" stacked" * stacked}">{markup}</div>{more * (len(frame) > MAX_TABLE_ROWS)}'


def _cell(value: Any, form: Format | None, is_text: bool, label: str = "") -> str:
    """Each cell aligns itself, since JupyterLab would put text on the right."""
    text = value if isinstance(value, Markup) else _text(_formatted(value, form))
    kind = "long" if len(re.sub(r"<[^>]*>", "", text)) > _LONG_CELL_CHARS else "text"
    look = f'class="{kind}" style="text-align:left"' if is_text else 'class="number"'
    return f'<div {look} title="{escape(label)}">{text}</div>' if label else f"<div {look}>{text}</div>"


def _formatted(value: Any, form: Format | None) -> str:
    if form is not None:
        return form(value) if callable(form) else format(value, form)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Real):
        number = float(value)
        return f"{number:,.0f}" if abs(number) >= 100 or number.is_integer() else f"{number:.3g}"
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def provenance(facts: Mapping[str, object]) -> None:
    """Where the figures come from. The software's versions are added."""
    versions = ", ".join(f"{name} {version(name)}" for name in ("capkit", "deepdiff", "pandas", "scipy"))
    facts = {**facts, "Software": f"{versions}, Python {platform.python_version()}"}
    rows = (
        f"<tr><th>{_cell(name, None, True)}</th><td>{_cell(value, None, True)}</td></tr>"
        for name, value in facts.items()
        if value
    )
    html(f"<table>{''.join(rows)}</table>")


def route_facts(routes: Mapping[str, "RouteInfo"]) -> dict[str, str]:
    """Each route's API and address, for `provenance`. The first is the baseline."""
    facts = {}
    for index, (name, route) in enumerate(routes.items()):
        for pattern, own in (route.tables or {"": route}).items():
            where = "simulated by the sandbox" if route.simulated else own.url
            models = f", for {pattern or 'other models'}" * bool(route.tables)
            facts[f"Route {name}{models}"] = f"{own.api} API, {where}{'' if index else ', the baseline'}"
    return facts


def run_facts(run: "Run") -> dict[str, str]:
    """A run's routes, sample, prices and spend, for `provenance`."""
    plan = run.plan
    facts = {"Run": f"{run.path.name + ', ' if run.path else ''}begun {plan.created} with capkit {plan.version}"}
    facts |= route_facts(run.routes)
    digest = plan.sample_sha256 or plan.rows_sha256
    facts["Sample"] = f"{plan.sample_name + ': ' if plan.sample_name else ''}{len(run.rows):,} rows, SHA-256 `{digest}`"
    sources = {
        " ".join(filter(None, [rates.source, rates.version, rates.date and f"(its latest price is of {rates.date})"]))
        for by_model in run.prices.values()
        for rates in by_model.values()
        if rates
    }
    facts["Prices"] = "; ".join(sorted(sources)) or "unknown"
    if not plan.recorded:
        spent = "simulated, so nothing was charged" if run.simulated else f"costing at most {usd(run.spent_usd)}"
        resumed = f", resumed {counted(run.starts - 1, 'time')}" * (run.starts > 1)
        more = sum(len(stage.calls) for stage in run.follow_ups)
        follow_ups = f" and {counted(more, 'follow-up call')}" * bool(more)
        facts["Calls"] = f"{len(run.calls):,} of {plan.calls:,} planned{follow_ups}, {spent}{resumed}"
    return facts
