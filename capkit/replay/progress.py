"""Run a sender from ordinary code, showing progress and surviving an interrupt."""

import asyncio
import contextlib
import sys
import threading
import time
from concurrent.futures import Future, wait

from tqdm import tqdm

from capkit.notebook import is_watched, tell
from capkit.replay.sender import Sender

_LOG_EVERY_S = 5
_LOG_LINES = 20  # at most this many steps of progress reach a log


def drive(sender: Sender, total: int, resume: str) -> None:
    """Send on a thread with its own event loop, since a kernel's loop is already running."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(sender.send_all())
    ended: Future[None] = Future()

    def work() -> None:
        try:
            with contextlib.closing(loop):
                loop.run_until_complete(task)
            ended.set_result(None)
        except BaseException as error:
            ended.set_exception(error)

    threading.Thread(target=work, name="capkit-sender", daemon=True).start()
    try:
        _show_progress(sender, total, ended)
    except KeyboardInterrupt:
        try:
            with contextlib.suppress(RuntimeError):  # the loop may just have closed
                loop.call_soon_threadsafe(sender.stop, "interrupted")
            tell(f"Interrupted. Recording the calls in flight; interrupt again to give them up. To resume, {resume}.")
            while not ended.done():
                wait([ended], 0.2)
        except KeyboardInterrupt:
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(task.cancel)
            wait([ended], 5)
        raise KeyboardInterrupt(f"To resume, {resume}.") from None
    ended.result()


def _show_progress(sender: Sender, total: int, ended: Future[None]) -> None:
    watched = is_watched()
    logged_step, logged_at = 0, time.monotonic()
    slowed: set[str] = set()
    with tqdm(total=total, unit="call", disable=not watched, file=sys.stdout, leave=False, ncols=90) as bar:
        while not wait([ended], 0.2).done:
            done, spent = len(sender.calls), f"USD {sender.budget.spent_usd:,.2f}"
            bar.set_postfix_str(spent, refresh=False)
            bar.update(done - bar.n)
            for route in {lane.route for lane in sender.lanes.values() if lane.pace.was_slowed} - slowed:
                tell(f"Route `{route}` has reached its rate limit. Slowing down to what it allows.")
                slowed.add(route)
            step = done * _LOG_LINES // total
            if not watched and step > logged_step and time.monotonic() - logged_at > _LOG_EVERY_S:
                tell(f"{done:,} of {total:,} calls, {spent}")
                logged_step, logged_at = step, time.monotonic()
