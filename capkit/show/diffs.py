"""Show the path report, and in JupyterLab the payloads behind a line of it."""

import copy
import secrets
from html import escape
from typing import Any

import orjson
import pandas as pd
from IPython.display import display

from capkit import notebook
from capkit.diff import drill_down
from capkit.diff.shapes import Keys
from capkit.errors import CapkitError
from capkit.runs import Run
from capkit.show import page
from capkit.text import counted

_MAX_SHOWN_CHARS = 50_000  # for each box, so that an answer with an image in it does not stall the browser
_CODE_STYLE = "white-space:pre-wrap;overflow-wrap:anywhere;line-height:1.4;margin:0"
_MARK_STYLE = "background:#f6d58b;color:#1f2937"  # both colours are set, so that it suits a dark theme too
_NOTES = {
    "absent": "no block of this kind came back",
    "fewer": "fewer came back",
    "retyped": "",
    "exposed": "shown as a call for the client",
    "shifted": "steadily",
}


def path_report(lines: pd.DataFrame) -> None:
    """Display lines of the path report for each route, streamed and unstreamed calls apart."""
    for (route, stream), own in lines.groupby(["route", "stream"], sort=False):
        counts = ", ".join(
            f"{counted(size, 'path')} {verdict}" for verdict, size in own["verdict"].value_counts().items()
        )
        page.say(f"On `{route}`, {'streamed' if stream else 'unstreamed'}: {counts}.")
        page.table(_readable(own), missing="")
    if lines.empty:
        page.say("Among the rows that both routes answered, no path was lost, changed or moved.")


def _readable(lines: pd.DataFrame) -> pd.DataFrame:
    """Choose the columns that a reader needs; `line` is the number that `payloads` takes."""
    return pd.DataFrame(
        {
            "line": lines.index,
            "verdict": lines["verdict"],
            "path": "`" + lines["path"] + "`",
            "pairs": [f"{count:,}/{of:,}" for count, of in zip(lines["count"], lines["of"], strict=True)],
            "detail": [_detail(line) for line in lines.itertuples()],
            "change": lines["change"],
        }
    )


def _detail(line: Any) -> str:
    """Say where a value went and what became of it."""
    note = _NOTES.get(line.note, line.note)
    if line.role == "input_tokens" and line.values and not line.same_api:
        note = "some APIs include cached tokens in this count and others do not"
    return "; ".join(filter(None, (line.to_path and f"to `{line.to_path}`", line.values, note)))


@notebook.hides_errors
def payloads(run: Run, diffs: pd.DataFrame, line: int, example: int = 0) -> None:
    """Display the two raw payloads behind a line, to a person in JupyterLab. They hold answers, so they are private."""
    if line not in diffs.index:
        raise CapkitError(f"The path report has no line {line}. Use a number from its `line` column.")
    if not notebook.is_watched():
        page.say("Raw payloads are private, so they are shown only in a live JupyterLab session.")
        return
    row = diffs.loc[[line]].iloc[0]
    evidence = drill_down(run, row, example)
    sides = (
        _side(run.baseline, evidence.baseline, evidence.baseline_keys),
        _side(row["route"], evidence.routed, evidence.routed_keys),
    )
    # A grid keeps the two values, and the two payloads, level with each other.
    cells = "".join(f"<div>{cell}</div>" for pair in zip(*sides, strict=True) for cell in pair)
    markup = (
        "<p><b>Private: clear this output before you share the notebook.</b></p>"
        f"<p><code>{escape(row['path'])}</code>, {escape(row['verdict'])}: row {escape(evidence.row_id)} "
        f"(example {example}; the last is {row['count'] - 1}).</p>"
        f'<div style="display:grid;grid-template-columns:repeat(2,minmax(0,1fr));gap:0 2em">{cells}</div>'
        f"<details><summary>DeepDiff of this pair</summary>{_box(evidence.difference.pretty())}</details>"
    )
    # The metadata keeps it out of `capkit report`.
    display(
        {"text/html": f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'},
        raw=True,
        metadata={"capkit": "private"},
    )


def _side(route: str, body: Any, keys: Keys | None) -> list[str]:
    """Return one side's two cells: the field's value, and the payload with the field marked."""
    if keys is None:
        return [f"<p><b>{escape(route)}</b> does not have this field.</p>", f"<hr>{_box(_json(body), height_em=33)}"]
    token = secrets.token_hex()
    rest, value = _replaced(body, keys, token)
    above, _, below = _json(rest).partition(f'"{token}"')
    above, _, start = above.rpartition("\n")
    end, _, below = below.partition("\n")
    indent = start[: len(start) - len(start.lstrip())]
    field = start + _json(value).replace("\n", f"\n{indent}") + end
    path = "root" + "".join(f"[{key!r}]" for key in keys)
    # The text above the field is in a box of its own, scrolled to its end, so that the mark is always in view.
    return [
        f"<p><b>{escape(route)}</b> has at <code>{escape(path)}</code>:</p>{_box(_json(value))}",
        f"<hr>{_box(above, from_end=True)}{_box(field, marked=True)}{_box(below)}",
    ]


def _replaced(body: Any, keys: Keys, new: str) -> tuple[Any, Any]:
    """Return a copy of a body with another value at one place, and the value that was there."""
    if not keys:
        return new, body
    body = copy.copy(body)
    body[keys[0]], old = _replaced(body[keys[0]], keys[1:], new)
    return body, old


def _json(body: object) -> str:
    """Indent a body."""
    return orjson.dumps(body, option=orjson.OPT_INDENT_2).decode()


def _box(text: str, from_end: bool = False, marked: bool = False, height_em: int = 16) -> str:
    """Escape text for a scrolling box, which opens at its start or at its end."""
    if len(text) > _MAX_SHOWN_CHARS:
        text = f"…{text[-_MAX_SHOWN_CHARS:]}" if from_end else f"{text[:_MAX_SHOWN_CHARS]}…"
    content = f'<mark style="{_MARK_STYLE}">{escape(text)}</mark>' if marked else escape(text)
    style = f"display:flex;flex-direction:column{'-reverse' * from_end};max-height:{height_em}em;overflow:auto"
    return f'<div style="{style}"><pre style="{_CODE_STYLE};flex:none">{content}</pre></div>'
