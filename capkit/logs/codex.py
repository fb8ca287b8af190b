"""Codex's session files, in which a call's model and session stand on earlier lines than its usage."""

from typing import Any

from capkit.apis.values import Body, as_dict
from capkit.logs.counts import Input, read_counts
from capkit.logs.entry import Entry, inside

_LINES = ("session_meta", "turn_context", "event_msg", "response_item", "token_usage_record", "compacted")


def is_codex(value: Body) -> bool:
    """Whether an entry is a line of a session."""
    return value.get("type") in _LINES and isinstance(value.get("payload"), dict)


class Sessions:
    """Reads sessions line by line. A fork or a subagent begins with a copy of its parent's lines, at new times."""

    def __init__(self) -> None:
        self._parents: dict[Any, Any] = {}
        self.begin(None)

    def begin(self, session: str | None) -> None:
        """Start on another session, or on a file that may not name its own."""
        self._session, self._model = session, None
        self._has_records = self._has_begun = False

    def read(self, value: Body) -> Entry | None:
        """The call that a line reports, if it does."""
        kind, payload = value["type"], value["payload"]
        if kind == "session_meta":
            self._open(payload)
            return None
        self._has_begun = True
        if kind == "turn_context":
            self._model = payload.get("model")
        if kind == "token_usage_record":
            self._has_records = True
            own, running = payload.get("usage"), payload.get("thread_token_usage")
        elif payload.get("type") == "token_count" and not self._has_records:
            info = as_dict(payload.get("info"))
            own, running = info.get("last_token_usage"), info.get("total_token_usage")
        else:
            return None
        usage, doubt = read_counts(as_dict(own), Input.WITH_CACHE)
        if not (usage.input_tokens or doubt):  # a report of rate limits, or of the context's size
            return None
        # Codex repeats a count with each report of rate limits. Only a call moves the running total.
        so_far = [as_dict(running).get(name) for name in ("input_tokens", "cached_input_tokens", "output_tokens")]
        return Entry(
            id=payload.get("response_id"),
            api="responses",
            model=payload.get("model") or self._model,
            time=value.get("timestamp"),
            workload="codex",
            conversation=self._session,
            usage=usage,
            doubt=doubt,
            key=(self._ancestors()[-1], str(so_far)) if running else None,
            unique_id=True,
        )

    def _open(self, meta: Body) -> None:
        session = str(meta.get("id"))
        parent = meta.get("forked_from_id") or inside(meta, ("source", "subagent", "thread_spawn", "parent_thread_id"))
        if parent:
            self._parents[session] = str(parent)
        if self._session is None or self._has_begun:
            self.begin(session)
        elif session not in (line := self._ancestors()):  # the copy of a parent's first line
            self._parents[line[-1]] = session

    def _ancestors(self) -> list[str | None]:
        """This session, and those that it came from."""
        line = [self._session]
        while (parent := self._parents.get(line[-1])) and parent not in line:
            line.append(parent)
        return line
