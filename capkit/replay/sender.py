"""Send jobs concurrently, in their order and under the cap, recording each call as it ends."""

import asyncio
import contextlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from heapq import heapify, heappop, heappush

import aiohttp
from msgspec.structs import replace

from capkit.apis.requests import is_streamed, model_of
from capkit.calls import Call
from capkit.config import Config
from capkit.logs.names import shown_model
from capkit.replay.bounds import Outgoing, unpriced
from capkit.replay.budget import Budget, Meter
from capkit.replay.order import Job
from capkit.replay.pace import Pace
from capkit.replay.prepare import body_for
from capkit.replay.refusals import (
    ROUTE_WIDE_CALLS,
    TRIAL_CALLS,
    has_answered,
    is_not_the_rows,
    is_rate_limited,
    is_refusing,
    may_be_outage,
    reason,
    retry_after_s,
)
from capkit.replay.wire import Endpoint, attempt, open_session
from capkit.runs.folder import Writer, serialise
from capkit.runs.load import Run
from capkit.runs.records import Entry, Exchange, read_call

_MAX_SUBSTITUTES = 2
_MAX_PASSED_OVER = 25  # calls in a row on one route that do not fit under the cap


class Sender:
    """Sends what is left of a run. `calls`, `stopped` and `budget` may be read from another thread."""

    def __init__(
        self,
        run: Run,
        jobs: list[Job],
        config: Config,
        endpoints: dict[str, Endpoint],
        tags: dict[str, str],
        writer: Writer,
        budget: Budget,
        watch: Callable[[Call], None] | None,
        expect_errors: bool,
    ) -> None:
        self._run, self._config, self._endpoints, self._tags = run, config, endpoints, tags
        self._writer, self._watch, self.budget = writer, watch, budget
        self.calls: list[Call] = []
        self.stopped: str | None = None
        self.refusal: tuple[str, str] | None = None  # the route and its reason
        self.unmet_usd = math.inf  # the smallest worst case that did not fit under the cap
        self._ready = [job for job in jobs if not job.waits]
        heapify(self._ready)
        self._active = 0
        self._wake, self._halt = asyncio.Event(), asyncio.Event()
        self._turn = asyncio.Lock()
        self._expect_errors = expect_errors
        # Until every route has answered once, the others do not run ahead and spend.
        answered = {call.route for call in run.calls if has_answered(call)}
        self._on_trial = set() if expect_errors else {job.route for job in jobs} - answered
        self._started: Counter[str] = Counter()
        self._held: list[Job] = []
        self._failures: dict[str, list[Call]] = defaultdict(list)
        self._last_reason: dict[str, str] = {}
        self._passed_over: Counter[str] = Counter()
        self._meter = Meter(run, {job.row.id for job in jobs if job.route == run.baseline})
        self.paces = {route: Pace(config.replay.concurrency, config.replay.patience_s) for route in config.routes}
        self.unpriced: Counter[str] = Counter()  # calls held back, by the price that they lack
        self.deferred: list[Call] = []  # failed for a reason that is not the row's, and are sent again on resuming
        self._in_doubt: dict[str, list[Call]] = defaultdict(list)  # failed, with no sign that the route was up
        self._last_good = {call.route: call for call in run.calls if not call.error}
        self._checking: set[str] = set()
        self._down: set[str] = set()

    def stop(self, why: str) -> None:
        """Start nothing more, and let the calls in flight finish: they are paid for."""
        self.stopped = self.stopped or why
        self._halt.set()
        for pace in self.paces.values():
            pace.halt()
        self._wake.set()

    async def send_all(self) -> None:
        """Work until every job is done or the run is stopped."""
        settings = self._config.replay
        self._writer.note(Entry(began=self._run.plan.kind))
        threads = ThreadPoolExecutor(settings.concurrency * 2)  # room for functions that outlive their timeout
        try:
            async with open_session(self._endpoints.values(), settings) as session:
                workers = [self._work(session, threads) for _ in range(settings.concurrency)]
                errors = await asyncio.gather(*workers, return_exceptions=True)
        finally:
            threads.shutdown(wait=False)
        self.budget.settle(0.0, self._meter.corrections_usd())
        if error := next(filter(None, errors), None):
            raise error
        if self.unmet_usd < math.inf:
            self.stop("cap")
        if not self.stopped and (silent := [route for route in self._on_trial if self._failures[route]]):
            self._refuse(silent[0])
        if self.unpriced or self.deferred:
            self.stop("unpriced" if self.unpriced else "unavailable")
        if self.stopped:
            void = self._failures[self.refusal[0]] if self.refusal else []
            self._writer.note(Entry(stopped=self.stopped, void=[call.key for call in void]))

    async def _work(self, session: aiohttp.ClientSession, threads: ThreadPoolExecutor) -> None:
        while job := await self._next_job():
            try:
                if call := await self._send(job, session, threads):
                    if call.error and self._may_defer(job.route):
                        await self._weigh_failure(job, call, session, threads)
                    self._finish(job, call)
            except BaseException:
                self.stop("interrupted")
                raise
            finally:
                self._active -= 1
                self._wake.set()

    async def _next_job(self) -> Job | None:
        while not self.stopped:
            # Held jobs also go when nothing else can, since a route on trial may be waiting for no call at all.
            if self._held and not (self._on_trial and (self._active or self._ready)):
                self._started.clear()
                self._ready += self._held
                self._held.clear()
                heapify(self._ready)
            if self._ready:
                job = heappop(self._ready)
                if self._on_trial and self._started[job.route] >= max(TRIAL_CALLS, self._config.replay.concurrency):
                    self._held.append(job)
                    continue
                self._started[job.route] += 1
                self._active += 1
                return job
            if not self._active:
                break
            self._wake.clear()
            await self._wake.wait()
        return None

    async def _send(
        self, job: Job, session: aiohttp.ClientSession, threads: ThreadPoolExecutor, is_check: bool = False
    ) -> Call | None:
        """Make one call, with its retries. None if it was held back or the run stopped. A check is not recorded."""
        await self._take_a_turn()
        settings = self._config.replay
        body, _, tagged = body_for(job.row, job.route, self._config, self._tags.get(job.route))
        pieces, model = serialise(body), model_of(body)
        rates = self._run.prices[job.route].get(model or "")
        sent = Outgoing(body, b"".join(pieces), rates, job.route == self._run.baseline)
        if not self._run.routes[job.route].simulated and (lacking := unpriced(sent)):
            self.unpriced[f'`{lacking}` under [prices."{shown_model(model)}"]'] += 1
            self._release(job, cached=False)
            return None
        spans = self._writer.store(pieces)
        exchange = Exchange(
            job.row.id, job.route, job.repeat, self._run.starts, model, is_streamed(body), tagged, spans
        )
        tries, pace = 0, self.paces[job.route]
        while True:
            call = None
            await pace.enter(job.rank)
            try:
                if not (call := await self._attempt(job, exchange, sent, session, threads)):
                    return None
                is_limited = is_rate_limited(call, exchange.text, job.route not in self._on_trial)
                if is_limited and settings.retries and pace.slow_down(call):
                    continue
            finally:
                pace.leave(was_admitted=bool(call and call.status != 429))
            if call.error and not tries:
                job.failed_s = time.time()
            # A route that has never been reached is more likely misspelt than busy.
            unreached = call.error == "connection_failed" and job.route in self._on_trial
            tries, retries = tries + 1, min(settings.retries, 1) if unreached else settings.retries
            wait_s = retry_after_s(call, tries) if tries <= retries and not (is_limited or is_check) else None
            if wait_s is None:
                if call.error:
                    self._last_reason[job.route] = reason(call, exchange.text)
                return call if is_check else replace(call, offset=self._writer.record(exchange))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._halt.wait(), wait_s)

    async def _attempt(
        self,
        job: Job,
        exchange: Exchange,
        sent: Outgoing,
        session: aiohttp.ClientSession,
        threads: ThreadPoolExecutor,
    ) -> Call | None:
        """Reserve, send once and settle. None if the cap or a stop kept it from being sent."""
        reserved_usd = self._meter.reservation_usd(job, sent)
        if not await self.budget.reserve(reserved_usd):
            self._pass_over(job, reserved_usd)
            return None
        charged_usd = 0.0
        try:
            if self.stopped:
                return None
            charged_usd = reserved_usd
            endpoint, settings = self._endpoints[job.route], self._config.replay
            await attempt(exchange, endpoint, job.row.headers, sent.data, session, threads, settings)
            exchange.attempts.append(exchange.failure or exchange.status or 0)
            call = read_call(exchange, job.row, self._config.routes[job.route].api)
            charged_usd = self._meter.charge_usd(call, exchange.text, sent, reserved_usd)
            return call
        finally:
            self.budget.settle(reserved_usd, charged_usd)

    def _may_defer(self, route: str) -> bool:
        """Where errors are expected, those of a route that never answered, or that is not retried, are the result."""
        return not self._expect_errors or bool(self._config.replay.retries and route in self._last_good)

    async def _weigh_failure(
        self, job: Job, call: Call, session: aiohttp.ClientSession, threads: ThreadPoolExecutor
    ) -> None:
        """Defer a failure unless it is the row's: a row that was answered before still is, and this one fails again."""
        route, good = call.route, self._last_good.get(call.route)
        is_down = (may_be_outage(call) and route in self._down) or (not good and (call.status or 0) >= 500)
        if is_not_the_rows(call) or is_down:
            self._defer([call])
        elif may_be_outage(call) and good and (good.started_s or 0) < job.failed_s:
            self._in_doubt[route].append(call)
            # One refusal is a finding by itself, where other failures need several.
            if route not in self._checking and (call.status == 403 or len(self._in_doubt[route]) >= ROUTE_WIDE_CALLS):
                self._checking.add(route)
                is_up = await self._succeeds(good, session, threads)
                is_the_rows = is_up and not await self._succeeds(call, session, threads)
                self._checking.remove(route)
                doubted = self._in_doubt.pop(route)
                if not is_up:
                    self._down.add(route)
                if not is_the_rows:
                    self._defer(doubted)

    async def _succeeds(self, call: Call, session: aiohttp.ClientSession, threads: ThreadPoolExecutor) -> bool:
        """Send a call once more, as a check that is not recorded."""
        check = await self._send(Job(call.row, call.route, call.repeat), session, threads, is_check=True)
        if check and not check.error:
            self._last_good[call.route] = check
        return bool(check and not check.error)

    def _defer(self, calls: list[Call]) -> None:
        self.deferred += calls
        self._writer.note(Entry(void=[call.key for call in calls]))

    async def _take_a_turn(self) -> None:
        """Start one call in each round of the loop. In a crowd, each one's clock would run while the rest prepare."""
        async with self._turn:
            await asyncio.sleep(0)

    def _finish(self, job: Job, call: Call) -> None:
        self.calls.append(call)
        self._passed_over[job.route] = 0
        failures = self._failures[job.route]
        if not has_answered(call) or (call.error and job.route in self._down):
            failures.append(call)
            if not self._expect_errors and is_refusing(
                failures, job.route not in self._on_trial, job.route in self._down
            ):
                self._refuse(job.route)
        elif not self.refusal:
            failures.clear()
            self._on_trial.discard(job.route)
        if not call.error:
            self._down.discard(job.route)
            self._last_good[job.route] = call
            if job.route not in self._checking:
                self._in_doubt[job.route].clear()
        self._release(job, cached=not call.error)
        if self._watch:
            self._watch(call)

    def _pass_over(self, job: Job, usd: float) -> None:
        """One expensive row, such as a PDF, should not end a run that has room for the others."""
        self.unmet_usd = min(self.unmet_usd, usd)
        self._passed_over[job.route] += 1
        if self._passed_over[job.route] >= _MAX_PASSED_OVER:
            self.stop("cap")
        self._release(job, cached=False)

    def _release(self, job: Job, cached: bool) -> None:
        followers = job.followers
        if not cached and followers and job.substitute < _MAX_SUBSTITUTES:
            # Nothing was cached, so the next call of this prefix goes alone in its place.
            followers[0].followers += followers[1:]
            followers[0].substitute = job.substitute + 1
            followers = followers[:1]
        for waiting in (*followers, *job.successors):
            waiting.waits -= 1
            if not waiting.waits:
                heappush(self._ready, waiting)

    def _refuse(self, route: str) -> None:
        self.refusal = self.refusal or (route, self._last_reason[route])
        self.stop("refused")
