"""`capkit sample`"""

import re
from pathlib import Path

import click

from capkit.errors import CapkitError
from capkit.logs.coverage import describe
from capkit.logs.sampling import sample_logs


@click.command("sample")
@click.argument("logs", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The sample.")
@click.option("-n", "--size", type=click.IntRange(min=1), default=500, show_default=True, help="The most rows to keep.")
@click.option("--seed", default=0, show_default=True, help="The same logs and seed give the same sample.")
@click.option("--workload-field", metavar="PATH", help="The field that names the workload, such as metadata.app.")
@click.option("--redact", "patterns", metavar="REGEX", multiple=True, help="Replace this too. May be repeated.")
@click.option("--no-redact", is_flag=True, help="Keep personal data and credentials that are inside prompts.")
def command(
    logs: tuple[Path, ...],
    output: Path,
    size: int,
    seed: int,
    workload_field: str | None,
    patterns: tuple[str, ...],
    no_redact: bool,
) -> None:
    """Turn production LOGS into a redacted sample for replay.ipynb.

    A log is a file or a folder of files, gzipped or not: your application's JSON Lines, OpenAI or Anthropic batch
    files, LiteLLM logs, Helicone exports, Bedrock invocation logs or HAR.
    """
    if patterns and no_redact:
        raise CapkitError("--redact and --no-redact contradict each other. Pass one of them.")
    try:
        compiled = [re.compile(pattern) for pattern in patterns]
    except re.error as error:
        raise CapkitError(f"--redact: not a regular expression ({error}). Put \\ before ( [ * + ? as text.") from None
    coverage = sample_logs(
        logs, output, size=size, seed=seed, redact=not no_redact, patterns=compiled, workload_field=workload_field
    )
    click.echo("\n".join(describe(coverage, output)))
    click.echo(f'\nNext: papermill replay.ipynb out.ipynb -p sample "{output}"')
