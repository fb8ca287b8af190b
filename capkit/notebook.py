"""What capkit needs from the kernel that runs a notebook: its parameters, and a way to the terminal."""

import ast
import contextlib
import os
import shlex
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

from capkit.errors import CapkitError, suggest
from capkit.examples import STARTER

_INJECTED = "# Parameters\n"  # how papermill starts the cell that it adds

_current: dict[str, Any] = {}  # the running notebook's name and parameters


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def begin(name: str) -> None:
    """Call this in the cell after the parameters. It refuses misspelt ones, and keeps a failed cell shareable."""
    shell = _shell()
    if shell is None:
        return
    _hide_private_errors(shell)
    cells = [cell for cell in shell.user_ns["In"][:-1] if cell]
    passed = _assigned(cells.pop()) if cells and cells[-1].startswith(_INJECTED) else []
    declared = next((names for cell in reversed(cells) if "run_dir" in (names := _assigned(cell))), [])
    for parameter in passed:
        if parameter not in declared and not parameter.startswith("PAPERMILL_"):
            raise CapkitError(f"{name}.ipynb has no parameter `{parameter}`. {suggest(parameter, declared)}")
    _current.update(name=name, parameters={parameter: shell.user_ns.get(parameter) for parameter in declared})


def _assigned(source: str) -> list[str]:
    try:
        statements = ast.parse(source).body
    except SyntaxError:
        return []
    targets = [target for node in statements if isinstance(node, ast.Assign) for target in node.targets]
    targets += [node.target for node in statements if isinstance(node, ast.AnnAssign)]
    return [target.id for target in targets if isinstance(target, ast.Name)]


def _hide_private_errors(shell: Any) -> None:
    """An unexpected error's message can quote a prompt, so a cell shows only its type and where it arose."""
    show = type(shell)._showtraceback

    def show_safely(kind: type, error: BaseException, lines: list[str]) -> None:
        if isinstance(error, CapkitError | KeyboardInterrupt):
            return show(shell, kind, error, [f"{kind.__name__}: {error}"])
        frames = traceback.extract_tb(error.__traceback__)
        places = [f"  {Path(frame.filename).name}, line {frame.lineno}, in {frame.name}" for frame in frames]
        message = "The message is hidden, as it may quote a prompt. In JupyterLab, `sys.last_value` holds it."
        return show(shell, kind, message, [*places, f"{kind.__name__}: {message}"])

    shell._showtraceback = show_safely


def resume_command(kind: str, folder: Path) -> str:
    """The command that takes up the run in `folder` again."""
    parameters = _current.get("parameters", {})
    notebook = f"{_current.get('name', kind)}.ipynb"
    if _current and not Path(notebook).exists():  # papermill does not tell a kernel which file it runs
        notebook = str(STARTER / "notebooks" / notebook).removeprefix(os.getcwd() + os.sep)
    words = ["papermill", notebook, "out.ipynb"]
    for name, value in (parameters | {"run_dir": parameters.get("run_dir") or folder}).items():
        if value not in (None, ""):
            words += ["-p", name, str(value)]
    # Windows' command prompt takes single quotes as part of a name.
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def is_watched() -> bool:
    """Whether a person sees output as it comes, in JupyterLab or a terminal, rather than in a log."""
    kernel = getattr(_shell(), "kernel", None)
    return bool(getattr(kernel, "_allow_stdin", False)) if kernel else sys.stderr.isatty()


def tell(message: str) -> None:
    """Print a line of progress. papermill keeps a cell's output to itself, so its terminal gets a copy."""
    kernel = getattr(_shell(), "kernel", None)
    print(message, file=sys.stdout if kernel else sys.stderr, flush=True)
    if kernel and not is_watched():
        terminal = getattr(sys.stderr, "_original_stdstream_copy", None) or 2
        with contextlib.suppress(OSError):
            os.write(terminal, f"\r{message}\n".encode())
