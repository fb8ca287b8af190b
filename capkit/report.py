"""Turn an executed notebook into one HTML file that opens offline, hides the code and prints well."""

import re
from html import escape
from pathlib import Path
from typing import Any

import mistune

from capkit.errors import CapkitError
from capkit.files import StrPath, read_json, write_text
from capkit.show.page import STYLE, WAITING

_as_html = mistune.create_markdown(escape=False, plugins=["strikethrough", "table", "url"])
_SHIPPED = re.compile(r"cell-\d+")  # the id of a cell that capkit wrote
# Nothing in a report may run or fetch anything, whatever a cell displayed.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>
body {{ max-width: 1040px; margin: 0 auto; padding: 8px min(24px, 4vw) 48px; color: #1a202c; background: #fff; }}
h1 {{ font-size: 17px; color: #667085; margin: .8em 0 .4em; }}
h2 {{ font-size: 19px; margin: 1.5em 0 .3em; padding-top: .7em; border-top: 1px solid #d5d9e0; }}
h2, h3 {{ break-after: avoid; }}
img {{ max-width: min(100%, 860px); break-inside: avoid; }}
pre {{ white-space: pre-wrap; }}
@page {{ margin: 14mm; }}
@media print {{ body {{ padding: 0; print-color-adjust: exact; }} }}
{style}</style>
</head>
<body class="capkit">
{body}
</body>
</html>
"""


def write_report(notebook: StrPath, output: StrPath | None = None) -> Path:
    """Write the report of an executed notebook, beside it unless `output` says otherwise."""
    target = Path(output or Path(notebook).with_suffix(".html"))
    stored = read_json(notebook)
    cells = stored.get("cells") if isinstance(stored, dict) else None
    if not isinstance(cells, list) or target.resolve() == Path(notebook).resolve():
        raise CapkitError(f"{notebook}: name the notebook that papermill wrote, such as out.ipynb, and an HTML output.")
    if not any(cell.get("outputs") for cell in cells):
        raise CapkitError(
            f"{notebook} has not been run. Run `papermill {notebook} out.ipynb`, then report on out.ipynb."
        )
    headings = ("".join(cell["source"]).partition("\n")[0] for cell in cells if cell["cell_type"] == "markdown")
    title = next((line.lstrip("# ") for line in headings if line.startswith("# ")), "capkit report")
    # A user's own cells may fail or run in any order. Those of a notebook that is not capkit's all count.
    own = [cell for cell in cells if _SHIPPED.fullmatch(str(cell.get("id")))] or cells
    failure = _failure(own) or (_failure(cells) if _is_waiting(own) else None)
    problem = None if failure else _out_of_step(own)
    if failure or problem:
        why = escape(failure or f"It {problem}.")
        body = f'<p class="headline">No result: the notebook did not finish.</p><p class="failed">{why}</p>'
    else:
        body = "\n".join(_cell(cell) for cell in cells if not _errors(cell))
    write_text(target, _PAGE.format(policy=_POLICY, title=escape(title), style=STYLE, body=body))
    if problem:
        raise CapkitError(f"{notebook} {problem}, so {target} says only that. Run all its cells, and save it again.")
    return target


def _errors(cell: dict[str, Any]) -> list[dict[str, Any]]:
    return [output for output in cell.get("outputs", []) if output["output_type"] == "error"]


def _failure(cells: list[dict[str, Any]]) -> str | None:
    """Why a notebook failed, if it did. Half a report could pass for a whole one."""
    # A failed gate ends its notebook with an error on purpose, in a last cell that is no part of the report.
    errors = [error for cell in (cells[:-1] if _left_out(cells[-1]) else cells) for error in _errors(cell)]
    return errors[0]["evalue" if errors[0]["ename"] == "CapkitError" else "ename"] if errors else None


def _is_waiting(cells: list[dict[str, Any]]) -> bool:
    """Whether a cell that is part of the report has yet to run, or the verdict to appear."""
    code = [cell for cell in cells if cell["cell_type"] == "code" and cell["source"] and not _left_out(cell)]
    outputs = [output.get("metadata", {}).get("capkit") for cell in code for output in cell["outputs"]]
    states = {cell["metadata"].get("papermill", {}).get("status") for cell in code}
    return WAITING in outputs or bool(states & {"pending", "running"}) or not all(c["execution_count"] for c in code)


def _out_of_step(cells: list[dict[str, Any]]) -> str | None:
    """Why a notebook's outputs may not all be of one run."""
    if _is_waiting(cells):
        return "was interrupted, or saved before every cell had run"
    counts = [cell["execution_count"] for cell in cells if cell.get("execution_count")]
    return None if counts == sorted(set(counts)) else "had a cell run again without those below it"


def _left_out(cell: dict[str, Any]) -> bool:
    return not {"no-report", "papermill-error-cell-tag"}.isdisjoint(cell["metadata"].get("tags", []))


def _cell(cell: dict[str, Any]) -> str:
    if _left_out(cell):
        return ""
    if cell["cell_type"] == "markdown":
        return str(_as_html("".join(cell["source"])))
    # Printed lines are progress, and outputs with capkit's metadata are styles or raw payloads.
    outputs = [output for output in cell.get("outputs", []) if "data" in output and "capkit" not in output["metadata"]]
    return "\n".join(_output(output["data"]) for output in outputs)


def _output(data: dict[str, Any]) -> str:
    text = escape("".join(data.get("text/plain", "")))
    if "image/png" in data:
        return f'<p><img alt="{text}" src="data:image/png;base64,{escape("".join(data["image/png"]).strip())}"></p>'
    if "text/html" in data:
        return "".join(data["text/html"])
    if "text/markdown" in data:
        return str(_as_html("".join(data["text/markdown"])))
    return f"<pre>{text}</pre>"
