"""Show the path report, and in JupyterLab the payloads behind a line of it."""

from html import escape
from typing import Any

import orjson
import pandas as pd
from IPython.display import display

from capkit import notebook
from capkit.diff import drill_down
from capkit.errors import CapkitError
from capkit.runs import Run
from capkit.show import page
from capkit.text import counted

_MAX_SHOWN_CHARS = 50_000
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


def payloads(run: Run, diffs: pd.DataFrame, line: int, example: int = 0) -> None:
    """Display the two raw payloads behind a line, to a person in JupyterLab. They hold answers, so they are private."""
    if line not in diffs.index:
        raise CapkitError(f"The path report has no line {line}. Use a number from its `line` column.")
    if not notebook.is_watched():
        page.say("Raw payloads are private, so they are shown only in a live JupyterLab session.")
        return
    row = diffs.loc[[line]].iloc[0]
    evidence = drill_down(run, row, example)
    sides = "".join(
        f'<div style="flex:1;min-width:0"><b>{escape(route)}</b>{_block(_json(body))}</div>'
        for route, body in ((run.baseline, evidence.baseline), (row["route"], evidence.routed))
    )
    markup = (
        f"<p><b>Private: clear this output before you share the notebook.</b> Row {escape(evidence.row_id)}, "
        f'<code>{escape(row["path"])}</code></p><div style="display:flex;gap:2em">{sides}</div>'
        f"<details><summary>DeepDiff of this pair</summary>{_block(evidence.difference.pretty())}</details>"
    )
    # The metadata keeps it out of `capkit report`.
    display(
        {"text/html": f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'},
        raw=True,
        metadata={"capkit": "private"},
    )


def _json(body: object) -> str:
    """Indent a body."""
    return orjson.dumps(body, option=orjson.OPT_INDENT_2).decode()


def _block(text: str) -> str:
    """Escape text for a scrolling box."""
    cut = text[:_MAX_SHOWN_CHARS] + ("\n…" if len(text) > _MAX_SHOWN_CHARS else "")
    return f'<pre style="white-space:pre-wrap;overflow:auto;max-height:40em">{escape(cut)}</pre>'
