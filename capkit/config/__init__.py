"""Read and check capkit.toml."""

import os
import re
import sys
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, get_args

import msgspec
from msgspec import field
from msgspec.inspect import StructType, type_info

from capkit.apis import LIVE_APIS
from capkit.apis.api import Cloud
from capkit.config.routes import Route
from capkit.config.sections import Eval, Price, Probe, Replay, Rule, Sandbox, Section, Traffic, check_prices
from capkit.errors import CapkitError, suggest
from capkit.files import StrPath, open_bytes

__all__ = ["Config", "Replay", "Route", "load_config", "load_function"]

MAX_CONFIG_BYTES = 8 * 2**20
DEFAULT_NAME = "capkit.toml"


class Config(Section, frozen=True):
    """All settings. The first route is the baseline."""

    routes: dict[str, Route] = {}
    replay: Replay = field(default_factory=Replay)
    traffic: Traffic | None = None
    prices: dict[str, Any] = {}
    probe: Probe = field(default_factory=Probe)
    sandbox: Sandbox = field(default_factory=Sandbox)
    rule: Rule | None = None
    eval: Eval = field(default_factory=Eval)
    path: Path | None = None  # where it was read from

    @property
    def baseline_api(self) -> str | None:
        """The first route's API, if there are routes."""
        return next((route.first.api for route in self.routes.values()), None)


_SET_BY_CAPKIT = {Config: "path", Route: "simulated"}
_TABLES: dict[str, type[Section]] = {
    "[routes.NAME]": Route,
    "[replay]": Replay,
    "[traffic]": Traffic,
    "[prices]": Price,
    "[probe]": Probe,
    "[sandbox]": Sandbox,
    "[rule]": Rule,
    "[eval]": Eval,
}


def load_config(path: StrPath | None = None) -> Config:
    """Read a config. With no path, read capkit.toml in the working directory if there is one."""
    if not path:
        return load_config(DEFAULT_NAME) if Path(DEFAULT_NAME).exists() else Config()
    with open_bytes(str(path)) as file:
        try:
            if len(data := file.read(MAX_CONFIG_BYTES + 1)) > MAX_CONFIG_BYTES:
                raise CapkitError(f"{path}: over {MAX_CONFIG_BYTES // 2**20} MB, so not a config. Name a TOML file.")
            text = data.decode("utf-8-sig")
            table = tomllib.loads(text)
        except UnicodeDecodeError:
            raise CapkitError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None
        except RecursionError:
            raise CapkitError(f"{path}: nested too deeply. Flatten its arrays and tables.") from None
        except tomllib.TOMLDecodeError as error:
            raise CapkitError(
                f"{path}: not valid TOML: {error}. Fix that line; text and patterns need quotes."
            ) from None

    def convert(value: Any, kind: Any, *section: str) -> Any:
        try:
            if kind in _SET_BY_CAPKIT and isinstance(value, dict) and _SET_BY_CAPKIT[kind] in value:
                raise msgspec.ValidationError(f"unknown field `{_SET_BY_CAPKIT[kind]}`")
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise CapkitError(_explain(str(error), kind, section, path, text)) from None

    # Routes are checked one by one because msgspec's errors do not name a dictionary's key.
    routes = convert(table.pop("routes", {}), dict[str, Any], "routes")
    routes = {name: convert(route, Route, "routes", name) for name, route in routes.items()}
    for name, route in routes.items():
        for pattern, keys in route.overrides.items():
            try:
                if banned := keys.keys() & {"for", _SET_BY_CAPKIT[Route]}:
                    raise msgspec.ValidationError(f"unknown field `{min(banned)}`")
                route.overridden(keys)
            except ValueError as error:
                raise CapkitError(_explain(str(error), Route, ["routes", name, "for", pattern], path, text)) from None
    config = msgspec.structs.replace(convert(table, Config), routes=routes, path=Path(str(path)))
    try:
        check_prices(config.prices)
    except ValueError as error:
        raise CapkitError(_explain(str(error), None, ["prices"], path, text)) from None
    if config.traffic and config.traffic.log:
        log = str(Path(path).parent / Path(config.traffic.log).expanduser())
        config = msgspec.structs.replace(config, traffic=msgspec.structs.replace(config.traffic, log=log))
    return config


def _explain(problem: str, kind: Any, section: Sequence[str], path: StrPath, text: str) -> str:
    """Turn a validation error into one that names the line and the remedy."""
    problem, _, at = problem.partition(" - at `$")
    inner = re.findall(r"\.(\w+)", at)
    keys = [*section, *inner]
    if unknown := re.search(r"unknown field `(.*)`", problem):
        keys.append(unknown[1])
        known = _known_keys(kind, inner)
        known = list(Price.__struct_fields__) if problem.endswith("in prices") else known
        advice = (
            _misplaced_pattern(keys) or _home_of(unknown[1]) or (suggest(unknown[1], known) if known else "Remove it.")
        )
        problem = f"unknown key `{unknown[1]}`. {advice}"
    elif problem.startswith("Invalid enum value") and keys[-1] == "api":
        problem = f"use one of {', '.join(sorted(LIVE_APIS))}."
    elif problem.startswith("Invalid enum value") and keys[-1] == "cloud":
        problem = f"use one of {', '.join(get_args(Cloud))}."
    else:
        problem = f"{problem.rstrip('.')}."
    return f"{path}, line {_line_of(keys, text)} ({'.'.join(keys)}): {problem}"


def _misplaced_pattern(keys: list[str]) -> str | None:
    """Advice for a route's unknown key that is really a pattern of models, or the piece of one after a dot."""
    if keys[0] == "routes" and re.search(r"^\d|\*|-\d", keys[-1]):
        return f'For models of their own, write [routes.{keys[1]}.for."PATTERN"], with the pattern in quotes.'
    return None


def _home_of(key: str) -> str | None:
    """A sentence that says which tables take a key, if any does. TOML puts a key in whichever table is above it."""
    homes = [name for name, section in _TABLES.items() if key in section.__struct_fields__]
    if key in Config.__struct_fields__ and key not in ("path", "prices"):
        return f"It is a table of its own: write [{key}{'.NAME' * (key == 'routes')}] above its keys."
    if not homes or key in _SET_BY_CAPKIT.values():
        return None
    return f"It belongs under {' or '.join(homes)}: move it there."


def _known_keys(kind: Any, inner: list[str]) -> list[str]:
    info: Any = type_info(kind or Any)
    for name in [*inner, None]:
        struct = next((t for t in getattr(info, "types", [info]) if isinstance(t, StructType)), None)
        fields = {f.encode_name: f.type for f in struct.fields} if struct else {}
        info = fields.get(name or "")
    return [name for name in fields if name not in _SET_BY_CAPKIT.values()]


def _line_of(keys: list[str], text: str) -> int:
    """The line on which the last of a dotted key's parts stands; tomllib keeps no positions."""
    offset = 0
    for key in keys:
        if match := re.compile(rf"""(?m)(^|[\[.{{,])[ \t"']*({re.escape(key)})["']?[ \t]*[=.\]]""").search(
            text, offset
        ):
            offset = match.end(2)
    return text.count("\n", 0, offset) + 1


def load_function(name: str) -> Callable[..., Any]:
    """Import the user's "module:function", looking in the working directory too."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        function = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise CapkitError(
            f'Cannot load `{name}` ({error}). Write it as "module:function", with the module installed or in the '
            "folder that you run from."
        ) from None
    if not callable(function):
        raise CapkitError(f'`{name}` is not a function. Write it as "module:function".')
    return function
