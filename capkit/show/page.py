"""The parts that every notebook's page is made of."""

import platform
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape, unescape
from importlib.metadata import version
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.display import display

from capkit import notebook
from capkit.findings import Finding, rank
from capkit.text import usd

if TYPE_CHECKING:
    import pandas as pd

    from capkit.runs import RouteInfo, Run

STYLE = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
MAX_TABLE_ROWS = 80
_LONG_CELL_CHARS = 28
_SIMULATED = "Simulated: capkit's sandbox stood in for a route. These figures say nothing about any real gateway."

Format = str | Callable[[Any], str]


def begin(name: str) -> None:
    """Start a notebook: refuse misspelt parameters, keep failed cells shareable, and load the styles."""
    notebook.begin(name)
    display({"text/html": f"<style>{STYLE}</style>"}, raw=True, metadata={"capkit": "style"})


def html(markup: str) -> None:
    """Display markup whose text is already escaped. JupyterLab is told not to read dollar signs as maths."""
    spaced = re.sub(r"</t[dh]>|</b>", "  ", re.sub(r"</(p|li|tr|h3|div)>|<br>", "\n", markup))
    plain = unescape(re.sub(r"<[^>]*>", "", spaced)).strip()
    page = f'<div class="capkit tex2jax_ignore mathjax_ignore">{markup}</div>'
    display({"text/html": page, "text/plain": plain}, raw=True)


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
) -> None:
    """The first screen: the verdict, its figures, the three findings that matter most, and what to do next."""
    parts = [f'<p class="simulated">{escape(_SIMULATED)}</p>'] if simulated else []
    parts.append(f'<p class="headline">{_text(headline)}</p>')
    cards = "".join(f"<div><b>{escape(value)}</b>{escape(name)}</div>" for name, value in figures.items())
    parts.append(f'<div class="figures">{cards}</div>')
    if top := most_important(findings):
        items = "".join(f"<li>{_tag(f)} <b>{escape(f.route)}:</b> {_text(f.message)}{_cost(f)}</li>" for f in top)
        parts.append(f"<h3>What matters most</h3><ol>{items}</ol>")
    if next_steps:
        parts.append(f"<h3>What to do next</h3><ul>{''.join(f'<li>{_text(step)}</li>' for step in next_steps)}</ul>")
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
    rows = []
    for finding in rank(findings):
        where = [
            f"Path: `{finding.path}`." if finding.path else "",
            "" if finding.stream is None else "Streamed calls." if finding.stream else "Unstreamed calls.",
            f"Workloads: {', '.join(finding.workloads[:8])}." if finding.workloads else "",
            f"Example rows: {', '.join(finding.examples)}." if finding.examples else "",
        ]
        remedy = f"<br><i>{_text(finding.remedy)}</i>" if finding.remedy else ""
        count = " of ".join(f"{number:,}" for number in (finding.count, finding.of) if number is not None)
        rows.append(
            f"<tr><td>{_tag(finding)}</td><td>{escape(finding.route)}</td>"
            f'<td class="long"><code>{escape(finding.code)}</code><br>{_text(finding.message)}{_cost(finding)}{remedy}'
            f'<br><span class="aside">{_text(" ".join(filter(None, where)))}</span></td>'
            f'<td class="number">{count}</td></tr>'
        )
    if not rows:
        return say("There are no findings.")
    _table('<th>severity</th><th>route</th><th>finding</th><th class="number">seen in</th>', rows, len(rows))


def table(frame: "pd.DataFrame", formats: Mapping[str, Format] | None = None, missing: str = "unknown") -> None:
    """Display a DataFrame. A format is a function or a spec such as ".1%"."""
    if frame.empty:
        return
    frame = frame.reset_index(drop=not any(frame.index.names))
    shown = frame.head(MAX_TABLE_ROWS)
    columns, heads = [], []
    for position, name in enumerate(shown.columns):
        column = shown.iloc[:, position]
        numeric = all(isinstance(value, Real) and not isinstance(value, bool) for value in column.dropna())
        texts = [
            missing if absent else _cell(value, (formats or {}).get(name))
            for value, absent in zip(column, column.isna(), strict=True)
        ]
        kinds = ["number" if numeric else "long" if len(text) > _LONG_CELL_CHARS else "" for text in texts]
        columns.append([f'<td class="{kind}">{_text(text)}</td>' for kind, text in zip(kinds, texts, strict=True)])
        heads.append(f'<th class="{"number" * numeric}">{escape(str(name).replace("_", " "))}</th>')
    _table("".join(heads), [f"<tr>{''.join(cells)}</tr>" for cells in zip(*columns, strict=True)], len(frame))


def _cell(value: Any, form: Format | None) -> str:
    if form is not None:
        return form(value) if callable(form) else format(value, form)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Integral | float):
        number = float(value)
        return f"{number:,.0f}" if abs(number) >= 100 or number.is_integer() else f"{number:.3g}"
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _table(head: str, rows: list[str], total: int) -> None:
    more = f'<p class="aside">The first {MAX_TABLE_ROWS} of {total:,} rows.</p>' if total > MAX_TABLE_ROWS else ""
    body = "".join(rows[:MAX_TABLE_ROWS])
    html(f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>{more}')


def provenance(facts: Mapping[str, object]) -> None:
    """Where the figures come from. The software's versions are added."""
    versions = ", ".join(f"{name} {version(name)}" for name in ("capkit", "deepdiff", "pandas", "scipy"))
    facts = {**facts, "Software": f"{versions}, Python {platform.python_version()}"}
    rows = "".join(
        f'<tr><th>{escape(name)}</th><td class="long">{_text(value)}</td></tr>'
        for name, value in facts.items()
        if value
    )
    html(f"<table>{rows}</table>")


def route_facts(routes: Mapping[str, "RouteInfo"]) -> dict[str, str]:
    """Each route's API and address, for `provenance`. The first is the baseline."""
    facts = {}
    for index, (name, route) in enumerate(routes.items()):
        where = "simulated by the sandbox" if route.simulated else route.url
        facts[f"Route {name}"] = f"{route.api} API, {where}{'' if index else ', the baseline'}"
    return facts


def run_facts(run: "Run") -> dict[str, str]:
    """A run's routes, sample, prices and spend, for `provenance`."""
    plan = run.plan
    facts = {"Run": f"{run.path.name + ', ' if run.path else ''}begun {plan.created} with capkit {plan.version}"}
    facts |= route_facts(run.routes)
    digest = plan.sample_sha256 or plan.rows_sha256
    facts["Sample"] = f"{plan.sample_name + ': ' if plan.sample_name else ''}{len(run.rows):,} rows, SHA-256 `{digest}`"
    sources = {
        " ".join(filter(None, [rates.source, rates.version, rates.date and f"as of {rates.date}"]))
        for by_model in run.prices.values()
        for rates in by_model.values()
        if rates
    }
    facts["Prices"] = "; ".join(sorted(sources)) or "unknown"
    if not plan.recorded:
        spent = "simulated, so nothing was charged" if run.simulated else f"costing at most {usd(run.spent_usd)}"
        resumed = f", resumed {run.starts - 1} times" if run.starts > 2 else ", resumed once" if run.starts == 2 else ""
        facts["Calls"] = f"{len(run.calls):,} of {plan.calls:,} planned, {spent}{resumed}"
    return facts
