"""The cache notebook's own sentences and tables."""

import pandas as pd

from capkit.cost.answer import answer_of, billed_calls, period_of, route_costs
from capkit.cost.audit import Audit
from capkit.files import file_sha256, now_text
from capkit.show import costs, page

_MOST_FIXES = 3  # on the first screen


def verdict(found: Audit) -> None:
    """The first screen: whether caching is delivered, what the log's traffic costs, and what to do."""
    answer = answer_of(found)
    steps = [f"{text} That saves {amount} {period_of(found)}." for amount, text in answer.fixes[:_MOST_FIXES]]
    if (others := len(answer.fixes) - _MOST_FIXES) > 0:
        steps.append(f"See the table of fixes below for {others:,} more.")
    steps += [finding.remedy for finding in page.most_important(answer.findings) if finding.remedy]
    steps = list(dict.fromkeys(steps))
    page.answer(answer.headline, answer.figures, answer.findings, steps, found.simulated, " ".join(answer.notes))


def fixes(found: Audit) -> None:
    """Each fix with its saving, and their total."""
    if not found.advice:
        return page.say("This log shows no fix that would save 5% of a priced workload's cost.")
    frame = _in_period(found, found.fixes, "saving_usd").rename(columns={"message": "what to change"})
    total = pd.DataFrame({"workload": ["total"], "saving_usd": [frame["saving_usd"].sum()]})
    page.say(f"The saving {period_of(found)}. Each fix is priced after those above it, so they add up.")
    page.table(pd.concat([frame, total])[[*_names(found), "what to change", "saving_usd"]], missing="")


def misses(found: Audit) -> None:
    """Why calls that were logged with usage alone missed, and what each cause costs."""
    frame = _in_period(found, found.misses, "extra_cost_usd").query("calls > 0")
    if not frame.empty:
        page.say(
            "These workloads were logged with usage alone, so the causes come from their conversations, pauses and "
            "counters. A prefix was rebuilt if a turn cached it again while its entry should have been alive. Calls "
            f"and tokens are those in the log. The extra cost is beyond that of a read, {period_of(found)}."
        )
        page.table(frame[[*_names(found), "cause", "calls", "tokens", "extra_cost_usd"]])


def _in_period(found: Audit, frame: pd.DataFrame, name: str) -> pd.DataFrame:
    return frame.rename(columns={"monthly_usd" if found.production.calls_per_day else "usd_per_1000_calls": name})


def _names(found: Audit) -> list[str]:
    return ["route", "workload"] if len(found.routes) > 1 else ["workload"]


def bills(found: Audit) -> None:
    """Each route's bill, beside what the model makes of it, and what full delivery or no caching would cost."""
    page.say(
        f"The cost {period_of(found)}. Billed is the logged tokens times their prices. Modelled is the same "
        "calls played through the cache model under the route's fitted behaviour: the closer the two, the more the "
        "other columns can be trusted. Only prompts show what was asked for."
    )
    keys = {"billed_usd": "", "modelled_usd": "_modelled", "as_asked_usd": "_as_asked"}
    columns = {name: route_costs(found, f"usd_per_1000_calls{key}") for name, key in keys.items()}
    columns["no_cache_usd"] = {name: served.uncached.sum() for name, served in found.served.items()}
    page.table(pd.DataFrame(columns, dtype=float).rename_axis("route"))


def provenance(found: Audit) -> None:
    """What the figures assume, what was left out, the prices and the log."""
    left_out = "; ".join(f"{reason}, {count:,}" for reason, count in found.left_out.most_common())
    untimed = "The log lacks times, so an expired entry cannot be told from a miss. " * (not found.production.arrivals)
    page.say(untimed + " ".join(found.production.notes), left_out and f"Entries left out: {left_out}.")
    costs.assumptions(found.models)
    names = "; ".join(f"{file.name}, SHA-256 `{file_sha256(file)}`" for file in found.files[:3])
    more = f"; and {len(found.files) - 3:,} more" * (len(found.files) > 3)
    page.provenance({"Log": names + more, "Calls": f"{billed_calls(found):,}", "Analysed": now_text()})
