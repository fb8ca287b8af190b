"""The verdict, the plot and the computed sentences of contract.ipynb."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from capkit.contracts import FIRST_BASELINE
from capkit.contracts.compare import NO_ACTION, Report
from capkit.contracts.frames import CheckFrames
from capkit.errors import CapkitError
from capkit.notebook import setting_advice
from capkit.show import page
from capkit.show.plots import COLOURS, GREY, figure, title
from capkit.text import percent, usd

_HEADLINES = {
    "pass": "Pass: {} is within its cache contract.",
    "review": "Review: something about {} changed, and its owner should look.",
    "fail": "Fail: {} breaks its cache contract.",
}


def verdict(check: CheckFrames) -> None:
    """The verdict, its cause, its cost and the next action, at the top of the notebook."""
    report = check.report
    headline = _HEADLINES[report.verdict].format(check.contract.workflow or "the workflow")
    figures = {
        "of input read from the cache": percent(report.cached_input_ratio),
        "in the baseline": percent(report.baseline_cached_input_ratio),
        "the contract's minimum": percent(report.minimum_cached_input_ratio),
        "more a month than the baseline": usd(report.monthly_usd),
    }
    changed = ", ".join(f"`{name}`" for name in report.changed_segments)
    steps = [] if report.next_action == NO_ACTION else [report.next_action]
    if report.baseline_run_id is None:
        steps.append(f"Once there is a baseline, {setting_advice('baseline', 'baseline.json')}.")
    if report.cause == "segment_changed":
        steps.append("If the change is intended, record it with `capkit bless`, which replaces the baseline.")
    if report.verdict == "fail" and not report.blocked:
        steps.append(f"Mode `{report.mode}` blocks nothing. To stop a release, {setting_advice('mode', 'enforce')}.")
    origin = f"Checked at {report.checked_at}. A check sends nothing. Its evidence is in `{check.folder.as_posix()}`."
    page.answer(
        " ".join(filter(None, [headline, report.explanation, changed and f"Changed: {changed}."])),
        figures,
        [],
        steps,
        report.simulated,
        " ".join([*report.other_notes, origin]),
    )


def cost(report: Report) -> None:
    """What a month of the candidate costs beyond the baseline and on what assumptions, or why that is unknown."""
    if (gap_usd := report.monthly_usd) is None:
        page.say(f"The monthly cost is unknown. {report.monthly_usd_basis}")
    else:
        gap = f"{usd(abs(gap_usd))} {'less' if gap_usd < 0 else 'more'}"
        page.say(f"A month of the candidate costs {gap} than the baseline. That assumes {report.monthly_usd_basis}")


def plot_ratios(history: pd.DataFrame, report: Report) -> Figure:
    """Each past run and the candidate against the minimum, with what each would have reached from a cold cache."""
    plot, axes = figure(height_in=3.4)
    numbers, last = range(1, len(history) + 1), len(history) + 1
    if len(history):
        axes.plot(numbers, history["ratio"], "o", color=COLOURS[0], label="past runs")
        axes.plot(numbers, history["cold_start_ratio"], "_", color=GREY, markersize=11, label="from a cold cache")
    if (ratio := report.cached_input_ratio) is not None:
        colour = COLOURS[1] if report.verdict == "fail" else COLOURS[2]
        axes.plot([last], [min(ratio, 1)], "D", color=colour, markersize=8, label=f"candidate, {ratio:.0%}")
    minimum = report.minimum_cached_input_ratio
    axes.axhline(minimum, color="black", linestyle="--", linewidth=1, label=f"minimum, {minimum:.0%}")
    axes.set(xlim=(0.4, last + 0.6), ylim=(-0.04, 1.04), xlabel="run, oldest first")
    axes.set_title(title("Input read from the cache", report.simulated), loc="left", fontsize=11)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    plot.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return plot


def provenance(check: CheckFrames) -> None:
    """The runs that were compared, their models and their pinned prices."""
    report = check.report
    prices = [
        report.pricing_source,
        f"version {report.pricing_version or 'unknown'}",
        f"checked {report.pricing_checked_at or 'at an unknown time'}",
    ]
    page.provenance(
        {
            "Contract": ", owned by ".join(filter(None, [report.contract_id, check.contract.owner])),
            "Reason for its minimum": check.contract.threshold_reason,
            "Candidate": ", route ".join(filter(None, [report.candidate_run_id, report.route])),
            "Baseline": report.baseline_run_id or "none",
            "Checked": f"{report.checked_at}, in mode {report.mode}",
            "Model": f"{report.requested_model or 'unknown'} asked for, {report.resolved_model or 'unknown'} answered",
            "Prices": ", ".join(filter(None, prices)),
            "Account group": report.effective_group,
            "Copied from the contract, not checked": ", ".join(report.copied_from_contract),
        }
    )


def enforce(report: Report) -> None:
    """Under `enforce`, end the notebook with an error, as `capkit check` ends with an exit code."""
    if report.blocked:
        raise CapkitError(f"The cache gate failed. {report.next_action} The evidence has been written.")
    if report.baseline_run_id is None and report.mode == "enforce":
        raise CapkitError(FIRST_BASELINE)
