"""Did the model that was asked for answer?"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

from capkit.apis.http import fell_back, served_model
from capkit.apis.models import (
    are_siblings,
    is_other_model,
    known_model,
    name_words,
    same_model,
    snapshot_date,
)
from capkit.checks.evidence import Compared, Pair
from capkit.findings import Finding, Severity

_MODEL_MESSAGES = {
    "other": "Another model answered: {now} in place of {was}. Quality and cost figures compare two models.",
    "unclear": "The route names {now} where the baseline has {was}. Check that it is the same model.",
    "fallback": "The gateway says that it fell back from its first choice, so another model or host may have answered.",
    "asked": "This route was asked for {now} and the baseline for {was}, so differences may be the model's own.",
    "alias": "The route reports its own alias and not the model, so a substitution would not show.",
}
_MODEL_SEVERITIES: dict[str, Severity] = {"other": "loss", "unclear": "review", "fallback": "review"}


def model_findings(compared: Compared) -> Iterator[Finding]:
    """Report calls that another model answered, going by the body and the gateway's headers."""
    cases: dict[tuple[str, str], list[Pair]] = defaultdict(list)
    for pair in compared.pairs:
        names = (pair.base.model, served_model(pair.base.headers) or pair.before.model, pair.call.model)
        case = _model_case(*names, pair.after.model, served_model(pair.call.headers), fell_back(pair.call.headers))
        if case:
            cases[case].append(pair)
    for (kind, message), pairs in cases.items():
        severity = _MODEL_SEVERITIES.get(kind, "info")
        remedy = None if severity == "info" else "Pin the model at the gateway, and turn its fallbacks off."
        yield compared.from_pairs("model_changed", severity, message, pairs, len(compared.pairs), remedy=remedy)


@lru_cache(maxsize=1024)
def _model_case(
    base_sent: str | None, base_said: str | None, sent: str | None, said: str | None, header: str | None, fallback: bool
) -> tuple[str, str] | None:
    """Return the kind of difference between the two models and its message, or None if there is none."""
    was = base_said or base_sent
    # A gateway may write the requested name into the body, whichever model it called.
    now = header if header and (not said or said == sent or not known_model(said)) else said
    if header and was and is_other_model(was, header) and is_other_model(base_sent or was, header):
        now = header
    if not was or not now:
        kind = None
    elif same_model(now, was):
        kind = "unclear" if len({date for name in (now, was) if (date := snapshot_date(name))}) > 1 else None
    elif base_sent and same_model(now, base_sent):
        kind = None
    elif sent and same_model(now, sent) and not (base_sent and same_model(sent, base_sent)):
        kind = "asked" if is_other_model(was, now) else "alias" if now == said else "unclear"
    elif set(name_words(now)) < set(name_words(was)) and not re.search(r"\d", now):
        kind = "alias"
    else:
        kind = "other" if is_other_model(was, now) or are_siblings(was, now) else "unclear"
    kind = "fallback" if fallback and kind != "other" else kind
    was, now = (f"`{name}`" if (name := known_model(model or "")) else "an unlisted name" for model in (was, now))
    return (kind, _MODEL_MESSAGES[kind].format(was=was, now=now)) if kind else None
