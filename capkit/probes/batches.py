"""The corpus as calls: many entries to each, and then one by one where such a call has failed."""

import re
from typing import NamedTuple

from capkit.apis.compose import CORPUS_LIMIT
from capkit.apis.corpus import assembled, corpus_of, entries, leaves_of, meaning, packed, vocabulary
from capkit.apis.defined import Side
from capkit.apis.edits import with_model, with_output_limit, with_streaming
from capkit.apis.requests import output_limit
from capkit.apis.values import Body


class Batch(NamedTuple):
    """The entries of one call. Those of a request are in the client's API, and those of an answer in the provider's."""

    side: Side
    api: str
    indexes: list[int]
    stream: bool  # a streamed request also has tools, and thinking where its entries allow that

    @property
    def label(self) -> str | None:
        """What it holds, if that is one entry."""
        return entries(self.api, self.side)[self.indexes[0]].label if len(self.indexes) == 1 else None


def batches(side: Side, api: str, other_api: str) -> list[Batch]:
    """Written entries and settings go streamed and not, and the other generated ones one way.

    A translator may rightly refuse what the other API has no place for, so each such kind is tried once and alone.
    """
    twice, once, foreign = list[int](), list[int](), dict[str, int]()
    meanings = vocabulary(other_api, side)[0]
    for index, entry in enumerate(entries(api, side)):
        if api != other_api and entry.source == "generated" and (side == "answer" or not entry.novel):
            continue
        if (
            api != other_api
            and side == "request"
            and not meanings.issuperset(map(meaning, leaves_of(api, side, entry)))
        ):
            foreign.setdefault(entry.kind if entry.source == "generated" else str(index), index)
        else:
            (twice if entry.novel and (entry.source != "generated" or side == "request") else once).append(index)
    return [
        # First, since a gateway may spend seconds on retrying one that it cannot translate.
        *(Batch(side, api, [index], False) for index in foreign.values()),
        *(Batch(side, api, pack, stream) for pack in packed(api, side, twice) for stream in (False, True)),
        *(Batch(side, api, pack, at % 2 == 1) for at, pack in enumerate(packed(api, side, once))),
    ]


def singly(failed: list[Batch]) -> list[Batch]:
    """Each entry of the failed calls alone, and streamed only if it failed only so."""
    streams: dict[tuple[Side, str, int], bool] = {}
    for batch in sorted(failed, key=lambda batch: batch.stream):
        for index in batch.indexes if len(batch.indexes) > 1 else ():
            streams.setdefault((batch.side, batch.api, index), batch.stream)
    return [Batch(side, api, [index], stream) for (side, api, index), stream in streams.items()]


def request_of(batch: Batch, api: str, model: str, tag: str, url: str) -> Body:
    """The request in the client's API. Every address in it is the recording upstream's, since gateways fetch them."""
    data, is_request = corpus_of(api)["request"], batch.side == "request"
    parts = [entries(api, "request")[index].body for index in batch.indexes] if is_request else []
    keys = {key for part in parts for key in part}
    if (batch.stream or not is_request) and "functions" not in keys:
        parts.append(data["tools"])
    if batch.stream and is_request and not any(re.fullmatch(corpus_of(api)["rules_out_thinking"], key) for key in keys):
        parts.append(data["thinking"])
    script = "plain" if is_request else "-".join(map(str, (batch.api, *batch.indexes)))
    body = with_model(
        assembled(api, [*parts, data["base"]], {"url": url, "ask": f"{tag}Go on. CORPUS:{script}"}), model
    )
    return with_streaming(api, body if output_limit(body) else with_output_limit(api, body, CORPUS_LIMIT), batch.stream)
