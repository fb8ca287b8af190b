"""`capkit plan`: what a replay would send where, and what that would cost."""

from collections import Counter
from collections.abc import Iterator

from capkit.config import Config
from capkit.config.routes import table_name
from capkit.cost.production import checked_production
from capkit.logs.names import shown_model
from capkit.replay.start import expected_spend, forecast
from capkit.sample import Sample
from capkit.text import counted


def describe_plan(sample: Sample, config: Config) -> Iterator[str]:
    """Check the config, its keys and the sample, and say what a replay would do."""
    production = checked_production(sample, config)
    if all(row.responses for row in sample.rows):
        yield f"All {counted(len(sample.rows), 'row')} hold their responses, so a replay sends nothing."
        return
    surveyed, routes, calls, unpriced, spend_usd = forecast(sample.rows, config)
    yield f"{len(surveyed.rows):,} of {counted(len(sample.rows), 'row')} would be sent, in {counted(calls, 'call')}:"
    for name, route in routes.items():
        for table, own in route.tables.items():
            rows = surveyed.tables[name, table]
            yield f"  {rows:>7,}  {own.host}  ({own.api} API, {table_name(name, table)})"
    changes = Counter({f"skipped because it {reason}": rows for reason, rows in surveyed.skipped.items()})
    changes.update({f"given {change}": rows for change, rows in surveyed.added.items()})
    for name, fields in surveyed.not_carried.items():
        changes.update({f"without {field} on {name}, whose API lacks it": rows for field, rows in fields.items()})
    if changes:
        yield "What capkit would do to each of so many rows:"
        yield from (f"  {rows:>7,}  {change}" for change, rows in changes.items())
    for model in map(shown_model, unpriced):
        yield f'Of those calls, the ones to {model} would wait until [prices."{model}"] gives `input` and `output`.'
    yield from production.notes
    cap_usd = config.replay.cap_usd(not config.routes)
    if not config.routes:
        yield "The config has no routes, so the sandbox stands in and nothing is charged."
    else:
        may_stop = " It may stop the run early: raise `max_usd` under [replay]." * (spend_usd[1] > cap_usd)
        yield f"{expected_spend(*spend_usd)}. The cap is USD {cap_usd:,.2f}.{may_stop}"
    yield "Nothing was sent."
