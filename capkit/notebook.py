"""What capkit needs from the kernel that runs a notebook: its parameters, who is watching, and the terminal."""

import ast
import contextlib
import os
import shlex
import subprocess
import sys
import traceback
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from capkit.errors import CapkitError, suggest

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PACKAGE = Path(__file__).parent
# A wheel carries the notebooks and examples inside the package; a checkout keeps them beside it.
STARTER = _PACKAGE / "starter" if (_PACKAGE / "starter").is_dir() else _PACKAGE.parent
_INJECTED = "# Parameters\n"  # how papermill starts the cell that it adds

_current: dict[str, Any] = {}  # the running notebook's name and parameters
_hidden: list[Exception] = []


def example(name: str) -> Path:
    """The path of a shipped example input."""
    return STARTER / "data" / name


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def read_parameters(name: str) -> None:
    """Call this in the cell after the parameters. It refuses misspelt ones, and remembers the others for advice."""
    shell = _shell()
    if shell is None:
        return
    cells = [cell for cell in shell.user_ns["In"][:-1] if cell]
    passed = _assigned(cells.pop()) if cells and cells[-1].startswith(_INJECTED) else []
    declared = next((names for cell in reversed(cells) if "run_dir" in (names := _assigned(cell))), [])
    for parameter in passed:
        if parameter not in declared and not parameter.startswith("PAPERMILL_"):
            raise CapkitError(f"{name}.ipynb has no parameter `{parameter}`. {suggest(parameter, declared)}")
    _current.update(name=name, parameters={parameter: shell.user_ns.get(parameter) for parameter in declared})


def refuse_earlier_notebook() -> None:
    """An earlier release's notebook would fail on one of its next imports, with no word of the remedy."""
    if (shell := _shell()) and "show.begin(" in shell.user_ns["In"][-1]:
        raise CapkitError("This notebook is from an earlier release. Run `capkit init --upgrade` in its folder.")


def _assigned(source: str) -> list[str]:
    try:
        statements = ast.parse(source).body
    except SyntaxError:
        return []
    targets = [target for node in statements if isinstance(node, ast.Assign) for target in node.targets]
    targets += [node.target for node in statements if isinstance(node, ast.AnnAssign)]
    return [target.id for target in targets if isinstance(target, ast.Name)]


def hides_errors(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For code that touches raw bodies. An unexpected error can quote a prompt, so a notebook gets only its place."""

    @wraps(function)
    def hiding(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[1:]  # none if the caller's own arguments were wrong
            if isinstance(error, CapkitError) or not frames or _shell() is None:
                raise
            _hidden[:] = [error]
        last = next((one for one in reversed(frames) if Path(one.filename).is_relative_to(_PACKAGE)), frames[-1])
        place = f"{Path(last.filename).name}, line {last.lineno}, in {last.name}"
        raise CapkitError(
            f"{type(_hidden[0]).__name__} at {place}. Its message is hidden, as it may quote a prompt. To see it, run "
            "`raise capkit.hidden_error()` in JupyterLab, and clear that cell before you share the notebook."
        )

    return hiding


def hidden_error() -> Exception:
    """The last error whose message was hidden. Private."""
    return _hidden[0] if _hidden else CapkitError("No error has been hidden in this kernel.")


def rerun_advice(kind: str, folder: Path) -> str:
    """How to run the notebook on `folder`: a cell to edit where a person is in JupyterLab, or else a command."""
    if _shell() is not None and is_watched():
        return f'set `run_dir = "{folder.as_posix()}"` in the first cell, and run all cells'
    if not _current:  # a script, whose other arguments are unknown
        return f'make the same call with `run_dir="{folder.as_posix()}"`'
    return f"run `{resume_command(kind, folder)}`"


def setting_advice(name: str, value: str) -> str:
    """How to give a notebook a parameter, likewise."""
    if _shell() is None:
        return f'pass `{name}="{value}"`'
    return f'set `{name} = "{value}"` in the first cell' if is_watched() else f"pass `-p {name} {value}`"


def resume_command(kind: str, folder: Path) -> str:
    """The command that takes up the run in `folder` again."""
    parameters = _current.get("parameters", {})
    notebook = f"{_current.get('name', kind)}.ipynb"
    if _current and not Path(notebook).exists():  # papermill does not tell a kernel which file it runs
        notebook = str(STARTER / "notebooks" / notebook).removeprefix(os.getcwd() + os.sep)
    words = ["papermill", notebook, "out.ipynb" if kind == "replay" else f"{kind}-out.ipynb"]
    for name, value in (parameters | {"run_dir": folder}).items():
        if value not in (None, ""):
            words += ["-p", name, str(value)]
    # Windows' command prompt takes single quotes as part of a name.
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def is_watched() -> bool:
    """Whether a person sees output as it comes, in JupyterLab or a terminal, rather than in a log."""
    kernel = getattr(_shell(), "kernel", None)
    return bool(kernel.get_parent().get("content", {}).get("allow_stdin")) if kernel else sys.stderr.isatty()


def tell(message: str) -> None:
    """Print a line of progress. papermill keeps a cell's output to itself, so its terminal gets a copy."""
    kernel = getattr(_shell(), "kernel", None)
    print(message, file=sys.stdout if kernel else sys.stderr, flush=True)
    if kernel and not is_watched():
        terminal = getattr(sys.stderr, "_original_stdstream_copy", None) or 2
        with contextlib.suppress(OSError):
            os.write(terminal, f"\r{message}\n".encode())
