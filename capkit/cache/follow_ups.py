"""Measure again, rather than guess: a few small calls on fresh prefixes. The live cache probes are the same calls."""

import time
from collections.abc import Iterable
from itertools import cycle, islice

from msgspec.structs import replace

from capkit.apis import compose
from capkit.apis.compose import MARKED, MARKED_1H, request, text, turn
from capkit.apis.prompt import PLACES
from capkit.apis.requests import LIVE_APIS
from capkit.apis.values import Body
from capkit.cache.findings import FOLLOW_UP
from capkit.cache.judge import Judged
from capkit.cache.replayed import Fitted
from capkit.calls import Row
from capkit.config import Config
from capkit.config.routes import FOLLOW_UP_SHARE
from capkit.errors import CapkitError
from capkit.groups import grouped
from capkit.notebook import tell
from capkit.replay import send
from capkit.runs import Run, load_run
from capkit.runs.folder import FOLLOW_UPS, FOLLOW_UPS_DUE, fingerprint
from capkit.text import counted, duration, listed, usd

# Two caches then show about ten misses, which the paired test calls a loss, and four are told from three or five.
PREFIXES, SENDS = 10, 8
IDLE_PREFIXES = 5  # for each place of a marker: the fewest that make a loss even if one of them fails
LONGEST_WAIT_S = 600  # nobody expects a replay to idle for longer
_PAST_EXPIRY = 1.1  # times the lifetime, as clocks differ
_CHARACTERS_PER_TOKEN = 6  # English takes four to five
_RULES = (
    "A parcel that is not collected within ten days goes back to the depot that sent it",
    "The driver signs the sheet at the gate and keeps one copy in the van",
    "A torn box is weighed again and the new weight is written on the label",
    "Cold goods are loaded last so that they are the first to come off",
    "The night shift counts the empty cages and tells the office before six",
)


def handbook(tokens: float, part: object = 0) -> str:
    """Dull text of at least so many tokens. Parts differ from their first words to their last."""
    count = int(tokens * _CHARACTERS_PER_TOKEN / len(_RULES[0])) + 1
    rules = " ".join(f"{rule}." for rule in islice(cycle(_RULES), count))
    return f"Depot handbook, part {part}. {rules} End of part {part}."


def echo(step: int = 0) -> str:
    """A question with a short answer. Steps differ, so that a gateway's response cache cannot answer them."""
    return f"Reply with exactly: OK {step}"


def marked_prompt(place: str, tokens: int, step: int, marker: Body = MARKED, part: object = 0) -> Body:
    """A prefix of at least so many tokens, whose marker is in one of PLACES, and then a question."""
    words, question, noted = handbook(tokens, part), turn("user", echo(step)), turn("assistant", "Noted.")
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    if place == "tools":
        return request(question, tools=[compose.tool("look_up", words, schema) | marker])
    if place == "system":
        return request(question, system=[text(words) | marker])
    if place == "messages":
        return request(turn("user", text(words) | marker), noted, question)
    if place == "tool results":
        call, result = compose.tool_call("look_up", {"city": "Oslo"}), compose.tool_result(words) | marker
        turns = (turn("user", "Which rules hold in Oslo?"), turn("assistant", call), turn("user", result))
        return request(*turns, noted, question, tools=[compose.tool("look_up", "Find a city's rules.", schema)])
    # A top-level marker lands on the last block, so the conversation grows.
    later = [one for earlier in range(step) for one in (noted, turn("user", echo(earlier)))]
    return request(turn("user", words), *later) | marker


def send_follow_ups(fitted: Fitted, config: Config, unverified: Iterable[tuple[str, str]]) -> Run:
    """Send the calls that a run still owes, and return it with them. A finished or recorded run owes none.

    `unverified` names the routes and workloads whose hidden lifetime matters to the bill.
    """
    run = fitted.run
    if run.path is None or not (due := run.path / FOLLOW_UPS_DUE).exists():
        return run
    unverified = set(unverified) if config.replay.wait_for_expiry and not run.simulated else set()
    unclear, hidden = [], []
    for judged in fitted.judged.values():
        for at, (group, fit) in enumerate(zip(judged.groups, judged.fits, strict=True)):
            if group.api in LIVE_APIS and group.workload != FOLLOW_UP:
                unclear += [(judged, at)] * fit.unclear
                can_wait = judged.evidence.trace.rules[at].ttl_s <= LONGEST_WAIT_S
                hidden += [(judged, at)] * bool(
                    fit.unverified and can_wait and (judged.route, group.workload) in unverified
                )
    if unclear:
        routes = listed(sorted({judged.route for judged, _ in unclear}))
        tell(
            f"{routes} missed the cache more than the baseline. Repeating fresh prefixes, to tell scatter from chance."
        )
        _send(run, config, _rows(run, unclear, ["system"] * PREFIXES, MARKED, range(SENDS)))
    if hidden:
        calls = [judged.evidence.trace.calls[judged.calls_of([at])] for judged, at in hidden]
        places = (
            sorted({PLACES[place] for own in calls for place in own["places"][own["long"]]} or {"system"})
            * IDLE_PREFIXES
        )
        written = _send(run, config, _rows(run, hidden, places, MARKED_1H, [0]))
        wait_s = _PAST_EXPIRY * max(judged.evidence.trace.rules[at].ttl_s for judged, at in hidden)
        if written and not written.stopped and _waited(max(call.started_s or 0 for call in written.calls) + wait_s):
            _send(run, config, _rows(run, hidden, places, MARKED_1H, [1]))
    due.unlink()
    return run.with_calls([]) if unclear or hidden else run


def _rows(
    run: Run, groups: list[tuple[Judged, int]], places: list[str], marker: Body, steps: Iterable[int]
) -> list[Row]:
    """A fresh prefix for each place, at each step, sent as these groups' rows are, on their routes and the baseline."""
    rows, by_id = [], {row.id: row for row in run.rows}
    kinds = grouped(
        groups, lambda one: (one[0].groups[one[1]].model, one[0].groups[one[1]].api, one[0].groups[one[1]].stream)
    )
    for (model, api, stream), alike in kinds.items():
        judged, at = alike[0]
        rule, like = judged.evidence.trace.rules[at], by_id[judged.ids[judged.calls_of([at])][0]]
        routes = tuple(dict.fromkeys([run.baseline, *(one.route for one, _ in alike)]))
        for number, place in enumerate(places):
            name = f"{fingerprint([model, api, stream, routes, marker])[:6]}-{number}"
            for step in steps:
                body = marked_prompt(place, max(rule.min_tokens, rule.step_tokens), step, marker, name)
                body = compose.spelt_for(api, model, body, stream, "thinking")
                rows.append(
                    Row(
                        f"follow-up-{name}-{step}", api, body, FOLLOW_UP, name, headers=like.headers, only_routes=routes
                    )
                )
    return rows


def _send(run: Run, config: Config, rows: list[Row]) -> Run | None:
    """Send rows as a small run inside the first, out of the share of its cap that was kept for them."""
    folder = (run.path or ...) / FOLLOW_UPS / fingerprint([row.id for row in rows])  # type: ignore[operator]
    whole = load_run(run.path or "", run.rows)
    earlier_usd = sum(one.spent_usd for one in whole.follow_ups if one.path != folder)
    cap_usd = config.replay.cap_usd(all(route.simulated for route in run.routes.values()))
    left_usd = cap_usd - whole.spent_usd + sum(one.spent_usd for one in whole.follow_ups)
    settings = replace(config.replay, max_usd=max(0.0, min(FOLLOW_UP_SHARE * cap_usd, left_usd)), isolate_caches=True)
    options = {"repeat": False, "expect_errors": True, "quiet": True, "nonce": run.plan.nonce, "spent_usd": earlier_usd}
    try:
        sent = send(rows, replace(config, replay=settings), folder, kind="follow-up", **options)  # type: ignore[arg-type]
    except CapkitError:
        tell("The follow-up calls could not be sent, so the cause stays open.")
        return None
    tell(f"Sent {counted(len(sent.calls), 'follow-up call')}, for at most {usd(sent.spent_usd)}.")
    return sent


def _waited(until_s: float) -> bool:
    """Idle until a moment, showing progress. False if that was interrupted."""
    tell(
        f"Usage hides the cache's lifetime, and it matters to the bill. Waiting {duration(max(0, until_s - time.time()))} "
        "for a short-lived entry to expire. Interrupt to skip this, or set `wait_for_expiry = false` under [replay]."
    )
    try:
        while (left_s := until_s - time.time()) > 0:
            time.sleep(min(left_s, 30))
            if left_s > 30:
                tell(f"{left_s - 30:.0f} seconds left.")
    except KeyboardInterrupt:
        tell("The wait was skipped, so the lifetime stays unverified.")
        return False
    return True
