"""Measure again, rather than guess: a few small calls on fresh prefixes. The live cache probes are the same calls."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import cycle, islice

from msgspec.structs import replace

from capkit.apis import compose
from capkit.apis.compose import MARKED, MARKED_1H, request, text, turn
from capkit.apis.prompt import PLACES
from capkit.apis.values import Body
from capkit.cache.findings import FOLLOW_UP
from capkit.cache.judge import JudgedGroup
from capkit.cache.replayed import Fitted
from capkit.calls import Row
from capkit.config import Config
from capkit.config.sections import FOLLOW_UP_SHARE
from capkit.errors import CapkitError
from capkit.groups import grouped
from capkit.notebook import tell
from capkit.replay import send
from capkit.runs import Run, load_run
from capkit.runs.folder import FOLLOW_UPS, FOLLOW_UPS_DUE, fingerprint, mark_finished
from capkit.text import counted, duration, listed, usd

# Two caches then show about ten misses, which the paired test calls a loss, and four are told from three or five.
PREFIXES, SENDS = 10, 8
CONVERSATIONS, TURNS = 4, 3  # eight chances to read a previous turn
IDLE_PREFIXES = 5  # for each place of a marker: the fewest that make a loss even if one of them fails
LONGEST_WAIT_S = 600  # nobody expects a replay to idle for longer
PAST_EXPIRY = 1.1  # times the lifetime, as clocks differ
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
    # With several properties, a route that shuffles them seldom repeats an order.
    properties = {name: {"type": "string"} for name in ("city", "depot", "day", "driver", "parcel")}
    schema = {"type": "object", "properties": properties, "required": ["city"]}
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


def conversation_prompt(tokens: int, step: int, part: object = 0) -> Body:
    """A conversation that gains a long turn at each step, marked on its system prompt and its newest block."""
    turns = []
    for earlier in range(step):
        turns += [turn("user", handbook(tokens / 2, earlier + 1), echo(earlier)), turn("assistant", f"OK {earlier}")]
    last = turn("user", handbook(tokens / 2, step + 1), text(echo(step)) | MARKED)
    return request(*turns, last, system=[text(handbook(tokens, part)) | MARKED])


def send_follow_ups(fitted: Fitted, config: Config, doubts: Iterable[tuple[str, str, str]]) -> Run:
    """Send the calls that a run still owes, and return it with them. A finished or recorded run owes none.

    `doubts` names the routes and workloads where the `cause` of a loss, or a hidden `lifetime`, matters to the bill.
    """
    run = fitted.run
    if run.path is None or not (due := run.path / FOLLOW_UPS_DUE).exists():
        return run
    doubted = set(doubts)
    groups = [one for judged in fitted.judged.values() for one in judged.each_group()]
    groups = [one for one in groups if one.group.workload != FOLLOW_UP and len(one.calls)]

    def in_doubt(about: str) -> list[JudgedGroup]:
        return [one for one in groups if (one.judged.route, one.group.workload, about) in doubted]

    unclear = [one for one in groups if one.fit.unclear]
    in_turns = [one for one in in_doubt("cause") if one.judged.baseline and one.calls["earlier"].any()]
    if missing := sorted({one.judged.route for one in unclear + in_turns}):
        tell(f"{listed(missing)} and the baseline missed the cache unequally. Sending fresh prefixes, to tell why.")
        rows = _rows(
            run, unclear, "repeats", [partial(marked_prompt, "system", marker=MARKED)] * PREFIXES, range(SENDS)
        )
        _send(run, config, rows + _rows(run, in_turns, "turns", [conversation_prompt] * CONVERSATIONS, range(TURNS)))

    hidden = [one for one in in_doubt("lifetime") if one.fit.unverified and one.rule.ttl_s <= LONGEST_WAIT_S]
    if hidden := hidden if config.replay.wait_for_expiry and not run.simulated else []:
        places = sorted({PLACES[place] for one in hidden for place in one.calls["places"][one.calls["long"]]})
        prompts = [partial(marked_prompt, place, marker=MARKED_1H) for place in places or ["system"]] * IDLE_PREFIXES
        written = _send(run, config, _rows(run, hidden, "idle", prompts, [0]))
        wait_s = PAST_EXPIRY * max(one.rule.ttl_s for one in hidden)
        if written and not written.stopped and _waited(max(call.started_s or 0 for call in written.calls) + wait_s):
            _send(run, config, _rows(run, hidden, "idle", prompts, [1]))
    due.unlink()
    if not run.stopped:
        mark_finished(run.path)
    return run.with_calls([]) if missing or hidden else run


def _rows(
    run: Run, groups: list[JudgedGroup], kind: str, prompts: Sequence[Callable[..., Body]], steps: Sequence[int]
) -> list[Row]:
    """Each prompt on a fresh prefix, at each step, sent as these groups' rows are, on their routes and the baseline."""
    rows, by_id = [], {row.id: row for row in run.rows}
    for (model, api, stream), alike in grouped(
        groups, lambda one: (one.group.model, one.group.api, one.group.stream)
    ).items():
        first = alike[0]
        headers = by_id[first.judged.ids[first.mask][0]].headers
        routes = tuple(dict.fromkeys([run.baseline, *(one.judged.route for one in alike)]))
        for number, prompt in enumerate(prompts):
            name = f"{kind}-{fingerprint([model, api, stream, routes, len(prompts)])[:6]}-{number}"
            for step in steps:
                body = prompt(max(first.rule.min_tokens, first.rule.step_tokens), step, part=name)
                body = compose.spelt_for(api, model, body, stream, "thinking")
                rows.append(Row(f"{name}-{step}", api, body, FOLLOW_UP, name, headers=headers, only_routes=routes))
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
    wait = duration(max(0, until_s - time.time()))
    tell(
        f"Usage hides the cache's lifetime, and it matters to the bill. Waiting {wait} for a short-lived entry to "
        "expire. Interrupt to skip this, or set `wait_for_expiry = false` under [replay]."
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
