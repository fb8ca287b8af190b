"""The `capkit` command. Each module beside this one is a subcommand, imported only when it runs."""

import io
import sys
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import click

from capkit.errors import CapkitError


class _CouldNotRun(click.ClickException):
    exit_code = 2  # 1 is kept for a check that ran and failed


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in iter_modules(__path__) if not module.name.startswith("_"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"capkit.cli.{cmd_name}").command if cmd_name in self.list_commands(ctx) else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CapkitError as error:
            raise _CouldNotRun(str(error)) from None


@click.group(cls=_Commands)
@click.version_option(package_name="capkit")
def main() -> None:
    """Measure what an LLM gateway silently loses, and what that costs a month."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale's encoding may lack a letter of a path or a workload
        sys.stdout.reconfigure(errors="backslashreplace")
