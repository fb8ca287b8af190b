"""A probe, the evidence that it is judged on, and the cell of the matrix that it fills."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from capkit.apis.answers import Answer, read_answer
from capkit.apis.asked import Asked, read_request
from capkit.apis.http import MASK, default_headers, replayable_headers
from capkit.apis.usage import Usage, read_usage
from capkit.apis.values import Body
from capkit.config.sections import FromEnv, Route
from capkit.findings import Severity
from capkit.runs import Call

Level = Literal["rejected", "accepted", "round_tripped", "honoured", "equivalent", "not_verified"]
# From worst to best. `not_verified` has no place among them.
LEVELS: tuple[Level, ...] = ("rejected", "accepted", "round_tripped", "honoured", "equivalent")
WORKING: tuple[Level, ...] = ("honoured", "equivalent")
PLAIN: tuple[bool, ...] = (False,)
STREAMED: tuple[bool, ...] = (True,)
NOT_FORWARDED = "A stored answer came back, so the request never reached the provider."


class Extras(Struct, frozen=True):
    """What a route's config adds to every call. Of header values, only versions and beta flags are kept."""

    headers: dict[str, str] = {}
    fields: tuple[str, ...] = ()

    @staticmethod
    def of(route: Route) -> "Extras":
        """Read them from a route."""
        given = {name: os.environ.get(v.env) if isinstance(v, FromEnv) else v for name, v in route.headers.items()}
        return Extras({name.lower(): MASK for name in given} | replayable_headers(given), tuple(route.body))

    def read(self, api: str, body: Body, headers: dict[str, str]) -> Asked:
        """A request with a row's headers, as it leaves for this route."""
        return read_request(api, body, default_headers(api) | headers | self.headers)


class Upstream(Struct, frozen=True):
    """The provider's side of a call, which only the wire test sees."""

    arrived: Asked
    status: int
    body: Any


class Seen(Struct, frozen=True, dict=True):
    """One step of a probe on one route."""

    call: Call
    sent: Asked
    upstream: Upstream | None = None

    @cached_property
    def answer(self) -> Answer:
        """What the client got."""
        return read_answer(self.call.body)

    @property
    def billed(self) -> Usage:
        """The provider's own counts where they are known, and else the route's."""
        return read_usage(self.upstream.body) if self.upstream else self.call.usage


class Verdict(NamedTuple):
    """A judge's answer. `severity` is set only where the evidence is against the route."""

    level: Level
    evidence: str  # shareable: capkit's own words and numbers
    severity: Severity | None = None
    code: str | None = None  # in place of the capability's usual finding code


Judge = Callable[[list[Seen], list[Seen]], Verdict]
"""Takes the steps on one route, then the same steps on the baseline."""


class Probe(Struct, frozen=True):
    """Requests to send in order, and their judge."""

    capability: str
    steps: Callable[[int], list[Body]]  # given the size in tokens that the model starts to cache at
    judge: Judge
    streams: tuple[bool, ...] = (False, True)
    asks: Callable[[Asked], Any] = bool  # false where the route's API cannot say it, and then nothing is sent
    later: Callable[[int], list[Body]] | None = None  # more steps like `steps`, after a wait
    then: Callable[[list[Seen]], list[Body]] | None = None  # later steps made from the answers, in the route's API
    wait_s: float = 0.0  # before the later steps
    headers: dict[str, str] = {}
    judges_errors: bool = False  # a failed step goes to the judge, rather than making the cell `rejected`
    stage: Literal["first", "timed", "last"] = "first"


class Cell(Struct, frozen=True):
    """One measured entry of the matrix. Every field is safe to share."""

    route: str
    api: str
    model: str
    stream: bool | None  # None: not sent in either way
    capability: str
    level: Level
    evidence: str
    severity: Severity | None = None
    code: str | None = None


def lost(evidence: str, code: str | None = None, level: Level = "accepted") -> Verdict:
    """The call succeeded, and something is demonstrably gone."""
    return Verdict(level, evidence, "loss", code)


def unverified(evidence: str) -> Verdict:
    """Nothing could show it either way."""
    return Verdict("not_verified", evidence)


def failed(step: Seen) -> Verdict:
    """A refusal of the request itself is `rejected`. A failure that may pass says nothing about the capability."""
    status = step.call.status or 0
    # Some gateways refuse with a 500, which only a retry tells from a hiccup.
    lasting = status == 501 or (status == 500 and step.call.attempts > 1)
    if lasting or (400 <= status < 500 and status not in (401, 402, 408, 409, 429)):
        who = " by the provider, as the gateway sent it on," if step.upstream and step.upstream.status >= 400 else ""
        return Verdict("rejected", f"Refused{who} with HTTP {status}.")
    return unverified(f"A call failed ({step.call.error})." if step.call.error else NOT_FORWARDED)
