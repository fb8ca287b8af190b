"""Slow down to what a route's rate limit allows."""

import asyncio
import time
from bisect import insort

from capkit.calls import Call
from capkit.replay.refusals import wait_after_s


class Pace:
    """Admits one route's calls. A rate limit pauses them and halves how many may be in flight; an answer adds one.

    Waiting calls go in the order of the run, so the one that was turned away is the first to try again.
    """

    def __init__(self, concurrency: int, patience_s: float) -> None:
        self._concurrency, self._patience_s = concurrency, patience_s
        self._room, self._in_flight = concurrency, 0
        self._waiting: list[int] = []
        self._changed = asyncio.Event()
        self._paused, self._pauses = False, 0
        self._limited_since_s: float | None = None  # with no call admitted since
        self._opens_at_s = 0.0
        self._is_halted = False
        self.was_slowed = False

    async def enter(self, rank: int) -> None:
        """Wait until this call may go, or the run is halted."""
        insort(self._waiting, rank)
        while not self._is_halted and (self._paused or self._in_flight >= self._room or self._waiting[0] != rank):
            await self._changed.wait()
        self._waiting.remove(rank)
        self._in_flight += 1
        self._wake()

    def leave(self, was_admitted: bool) -> None:
        """Note that an attempt has ended, and whether it got past the rate limit."""
        self._in_flight -= 1
        if was_admitted:
            self._room, self._pauses, self._limited_since_s = min(self._room + 1, self._concurrency), 0, None
        self._wake()

    def slow_down(self, call: Call) -> bool:
        """Pause as a rate limit asks. False if the route would then have admitted nothing for too long."""
        now_s = time.monotonic()
        self._limited_since_s = self._limited_since_s or now_s
        opens_at_s = now_s + wait_after_s(call, self._pauses + (not self._paused))
        if opens_at_s - self._limited_since_s > self._patience_s:
            return False
        self._opens_at_s = max(self._opens_at_s, opens_at_s)
        if not self._paused:
            self._paused, self._pauses, self._room = True, self._pauses + 1, max(1, self._room // 2)
            self.was_slowed = True
            self._reopen()
        return True

    def halt(self) -> None:
        """Let every waiting call go, to find that the run has stopped."""
        self._is_halted = True
        self._wake()

    def _reopen(self) -> None:
        if (left_s := self._opens_at_s - time.monotonic()) > 0:
            asyncio.get_running_loop().call_later(left_s, self._reopen)
        else:
            self._paused = False
            self._wake()

    def _wake(self) -> None:
        if self._waiting:
            self._changed.set()
            self._changed = asyncio.Event()
