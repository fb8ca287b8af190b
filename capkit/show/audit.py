"""The cache notebook's own sentences and tables."""

import pandas as pd

from capkit.cost.answer import answer_of, billed_calls, period_of, route_costs
from capkit.cost.audit import Audit
from capkit.files import file_sha256, now_text
from capkit.show import costs, page

_MOST_FIXES = 3  # on the first screen


def verdict(audit: Audit) -> None:
    """The first screen: whether caching is delivered, what the log's traffic costs, and what to do."""
    answer = answer_of(audit)
    steps = [f"{text} That saves {amount} {period_of(audit)}." for amount, text in answer.fixes[:_MOST_FIXES]]
    if (others := len(answer.fixes) - _MOST_FIXES) > 0:
        steps.append(f"See the table of fixes below for {others:,} more.")
    steps += [finding.remedy for finding in page.most_important(answer.findings) if finding.remedy]
    steps = list(dict.fromkeys(steps))
    page.answer(answer.headline, answer.figures, answer.findings, steps, audit.simulated, " ".join(answer.notes))


def fixes(audit: Audit) -> None:
    """Each fix with its saving, and their total."""
    if not audit.advice:
        return page.say("This log shows no fix that would save 5% of a priced workload's cost.")
    frame = _in_period(audit, audit.fixes, "saving_usd").rename(columns={"message": "what to change"})
    total = pd.DataFrame({"workload": ["total"], "saving_usd": [frame["saving_usd"].sum()]})
    page.say(f"The saving {period_of(audit)}. Each fix is priced after those above it, so they add up.")
    page.table(pd.concat([frame, total])[[*_names(audit), "what to change", "saving_usd"]], missing="")


def misses(audit: Audit) -> None:
    """Why calls that were logged with usage alone missed, and what each cause costs."""
    frame = _in_period(audit, audit.misses, "extra_cost_usd").query("calls > 0")
    if not frame.empty:
        page.say(
            "These workloads were logged with usage alone, so the causes come from their conversations, pauses and "
            "counters. A prefix was rebuilt if a turn cached it again while its entry should have been alive. Calls "
            f"and tokens are those in the log. The extra cost is beyond that of a read, {period_of(audit)}."
        )
        page.table(frame[[*_names(audit), "cause", "calls", "tokens", "extra_cost_usd"]])


def _in_period(audit: Audit, frame: pd.DataFrame, name: str) -> pd.DataFrame:
    return frame.rename(columns={"monthly_usd" if audit.production.calls_per_day else "usd_per_1000_calls": name})


def _names(audit: Audit) -> list[str]:
    return ["route", "workload"] if len(audit.routes) > 1 else ["workload"]


def bills(audit: Audit) -> None:
    """Each route's bill, beside what the model makes of it, and what full delivery or no caching would cost."""
    page.say(
        f"The cost {period_of(audit)}. Billed is the logged tokens times their prices. Modelled is the same "
        "calls played through the cache model under the route's fitted behaviour: the closer the two, the more the "
        "other columns can be trusted. Only prompts show what was asked for."
    )
    keys = {"billed_usd": "", "modelled_usd": "_modelled", "as_asked_usd": "_as_asked"}
    columns = {name: route_costs(audit, f"usd_per_1000_calls{key}") for name, key in keys.items()}
    columns["no_cache_usd"] = {name: served.uncached.sum() for name, served in audit.served.items()}
    page.table(pd.DataFrame(columns, dtype=float).rename_axis("route"))


def provenance(audit: Audit) -> None:
    """What the figures assume, what was left out, the prices and the log."""
    left_out = "; ".join(f"{reason}, {count:,}" for reason, count in audit.left_out.most_common())
    untimed = "The log lacks times, so an expired entry cannot be told from a miss. " * (not audit.production.arrivals)
    page.say(untimed + " ".join(audit.production.notes), left_out and f"Entries left out: {left_out}.")
    costs.assumptions(audit.models)
    names = "; ".join(f"{file.name}, SHA-256 `{file_sha256(file)}`" for file in audit.files[:3])
    more = f"; and {len(audit.files) - 3:,} more" * (len(audit.files) > 3)
    page.provenance({"Log": names + more, "Calls": f"{billed_calls(audit):,}", "Analysed": now_text()})
