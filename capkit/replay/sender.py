"""Send jobs concurrently, in their order and under the cap, recording each call as it ends."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from heapq import heapify, heappop, heappush

import aiohttp
from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.clouds import enveloped
from capkit.apis.requests import is_streamed, model_of, without_plain_turns
from capkit.calls import Call
from capkit.config import Config
from capkit.config.routes import OWN_KEYS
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
    refuses_credentials,
    retry_after_s,
)
from capkit.replay.wire import Endpoint, Endpoints, attempt, open_session
from capkit.runs.folder import Writer, serialise
from capkit.runs.load import Run
from capkit.runs.records import Entry, Exchange, read_call

_MAX_SUBSTITUTES = 2
_MAX_PASSED_OVER = 25  # calls in a row on one route that do not fit under the cap


class Lane(Struct, eq=False):
    """What is known of one address of one route. A provider's limit or outage is not that of the route's others."""

    route: str
    endpoint: Endpoint
    pace: Pace
    last_good: Call | None = None
    on_trial: bool = False  # until every lane has answered once, the others do not run ahead and spend
    started: int = 0  # calls, while any lane is on trial
    failures: list[Call] = []  # since the last answer
    last_reason: str = ""
    passed_over: int = 0
    in_doubt: list[Call] = []  # failed, with no sign that the lane was up
    is_checking: bool = False
    is_down: bool = False


class Sender:
    """Sends what is left of a run. `calls`, `stopped` and `budget` may be read from another thread."""

    def __init__(
        self,
        run: Run,
        jobs: list[Job],
        config: Config,
        endpoints: Endpoints,
        tags: dict[str, str],
        writer: Writer,
        budget: Budget,
        watch: Callable[[Call], None] | None,
        expect_errors: bool,
    ) -> None:
        self._run, self._config, self._tags = run, config, tags
        self._writer, self._watch, self.budget = writer, watch, budget
        self.calls: list[Call] = []
        self.stopped: str | None = None
        self.refusal: Lane | None = None
        self.unmet_usd = math.inf  # the smallest worst case that did not fit under the cap
        self._ready = [job for job in jobs if not job.waits]
        heapify(self._ready)
        self._active = 0
        self._wake, self._halt = asyncio.Event(), asyncio.Event()
        self._turn = asyncio.Lock()
        self._expect_errors = expect_errors
        self._held: list[Job] = []
        self._meter = Meter(run, {job.row.id for job in jobs if job.route == run.baseline})
        self.unpriced: Counter[str] = Counter()  # calls held back, by the price that they lack
        self.deferred: list[Call] = []  # failed for a reason that is not the row's, and are sent again on resuming
        self.lanes = {
            key: Lane(key[0], endpoint, Pace(config.replay.concurrency, config.replay.patience_s))
            for key, endpoint in endpoints.items()
        }
        for job in () if expect_errors else jobs:
            self._lane(job).on_trial = True
        for call in run.calls:
            if has_answered(call) and (lane := self.lanes.get(self._key(call))):
                lane.on_trial, lane.last_good = False, lane.last_good if call.error else call

    def _key(self, of: Job | Call) -> tuple[str, str]:
        return of.route, self._config.routes[of.route].table_for(model_of(of.row.request)) or OWN_KEYS

    def _lane(self, of: Job | Call) -> Lane:
        return self.lanes[self._key(of)]

    def stop(self, why: str) -> None:
        """Start nothing more, and let the calls in flight finish: they are paid for."""
        self.stopped = self.stopped or why
        self._halt.set()
        for lane in self.lanes.values():
            lane.pace.halt()
        self._wake.set()

    async def send_all(self) -> None:
        """Work until every job is done or the run is stopped."""
        settings = self._config.replay
        self._writer.note(Entry(began=self._run.plan.kind))
        threads = ThreadPoolExecutor(settings.concurrency * 2)  # room for functions that outlive their timeout
        try:
            async with open_session([lane.endpoint for lane in self.lanes.values()], settings) as session:
                workers = [self._work(session, threads) for _ in range(settings.concurrency)]
                errors = await asyncio.gather(*workers, return_exceptions=True)
        finally:
            threads.shutdown(wait=False)
        self.budget.settle(0.0, self._meter.corrections_usd())
        if error := next(filter(None, errors), None):
            raise error
        if self.unmet_usd < math.inf:
            self.stop("cap")
        if not self.stopped and (silent := [lane for lane in self.lanes.values() if lane.on_trial and lane.failures]):
            self._refuse(silent[0])
        if self.unpriced or self.deferred:
            self.stop("unpriced" if self.unpriced else "unavailable")
        if self.stopped:
            void = self.refusal.failures if self.refusal else []
            self._writer.note(Entry(stopped=self.stopped, void=[call.key for call in void]))

    async def _work(self, session: aiohttp.ClientSession, threads: ThreadPoolExecutor) -> None:
        while job := await self._next_job():
            try:
                if call := await self._send(job, session, threads):
                    if call.error and self._may_defer(self._lane(job)):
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
            any_on_trial = any(lane.on_trial for lane in self.lanes.values())
            # Held jobs also go when nothing else can, since a lane on trial may be waiting for no call at all.
            if self._held and not (any_on_trial and (self._active or self._ready)):
                for lane in self.lanes.values():
                    lane.started = 0
                self._ready += self._held
                self._held.clear()
                heapify(self._ready)
            if self._ready:
                job = heappop(self._ready)
                if any_on_trial:
                    lane = self._lane(job)
                    if lane.started >= max(TRIAL_CALLS, self._config.replay.concurrency):
                        self._held.append(job)
                        continue
                    lane.started += 1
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
        settings, lane = self._config.replay, self._lane(job)
        route, pace = lane.endpoint.route, lane.pace
        body, _, tagged = body_for(job.row, job.route, self._config, self._tags.get(job.route))
        wrapped, headers = (
            (body, job.row.headers) if route.call else enveloped(route.api, route.sending, body, job.row.headers)
        )
        pieces, model = serialise(wrapped), model_of(body)
        rates = self._run.prices[job.route].get(model or "")
        sent = Outgoing(without_plain_turns(body), b"".join(pieces), rates, job.route == self._run.baseline, headers)
        if not route.simulated and (lacking := unpriced(sent)):
            self.unpriced[f'{lacking} under [prices."{shown_model(model)}"]'] += 1
            self._release(job, cached=False)
            return None
        spans, api = self._writer.store(pieces), None if route.api == self._run.routes[job.route].api else route.api
        exchange = Exchange(
            job.row.id, job.route, job.repeat, self._run.starts, model, is_streamed(body), tagged, spans, api
        )
        tries, is_renewed = 0, False
        while True:
            call = None
            await pace.enter(job.rank)
            try:
                if not (call := await self._attempt(job, lane, exchange, sent, session, threads)):
                    return None
                is_limited = is_rate_limited(call, exchange.text, not lane.on_trial)
                if is_limited and settings.retries and pace.slow_down(call):
                    continue
            finally:
                pace.leave(was_admitted=bool(call and call.status != 429))
            if lane.endpoint.sign_in and refuses_credentials(call) and not is_renewed:
                lane.endpoint.sign_in.forget()
                is_renewed = True
                continue
            if call.error and not tries:
                job.failed_s = time.time()
            # A route that has never been reached is more likely misspelt than busy.
            unreached = call.error == "connection_failed" and lane.on_trial
            tries, retries = tries + 1, min(settings.retries, 1) if unreached else settings.retries
            wait_s = retry_after_s(call, tries) if tries <= retries and not (is_limited or is_check) else None
            if wait_s is None:
                if call.error:
                    lane.last_reason = reason(call, exchange.text)
                return call if is_check else replace(call, offset=self._writer.record(exchange))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._halt.wait(), wait_s)

    async def _attempt(
        self,
        job: Job,
        lane: Lane,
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
            await attempt(exchange, lane.endpoint, sent.headers, sent.data, session, threads, self._config.replay)
            exchange.attempts.append(exchange.failure or exchange.status or 0)
            call = read_call(exchange, job.row, lane.endpoint.route.api)
            charged_usd = self._meter.charge_usd(call, exchange.text, sent, reserved_usd)
            return call
        finally:
            self.budget.settle(reserved_usd, charged_usd)

    def _may_defer(self, lane: Lane) -> bool:
        """Where errors are expected, those of a route that never answered, or that is not retried, are the result."""
        return not self._expect_errors or bool(self._config.replay.retries and lane.last_good)

    async def _weigh_failure(
        self, job: Job, call: Call, session: aiohttp.ClientSession, threads: ThreadPoolExecutor
    ) -> None:
        """Defer a failure unless it is the row's: a row that was answered before still is, and this one fails again."""
        lane = self._lane(call)
        good = lane.last_good
        is_down = (may_be_outage(call) and lane.is_down) or (not good and (call.status or 0) >= 500)
        if is_not_the_rows(call) or is_down:
            self._defer([call])
        elif may_be_outage(call) and good and (good.started_s or 0) < job.failed_s:
            lane.in_doubt.append(call)
            # One refusal is a finding by itself, where other failures need several.
            if not lane.is_checking and (call.status == 403 or len(lane.in_doubt) >= ROUTE_WIDE_CALLS):
                lane.is_checking = True
                is_up = await self._succeeds(good, session, threads)
                is_the_rows = is_up and not await self._succeeds(call, session, threads)
                doubted, lane.in_doubt, lane.is_checking = lane.in_doubt, [], False
                lane.is_down |= not is_up
                if not is_the_rows:
                    self._defer(doubted)

    async def _succeeds(self, call: Call, session: aiohttp.ClientSession, threads: ThreadPoolExecutor) -> bool:
        """Send a call once more, as a check that is not recorded."""
        check = await self._send(Job(call.row, call.route, call.repeat), session, threads, is_check=True)
        if check and not check.error:
            self._lane(call).last_good = check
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
        lane = self._lane(job)
        lane.passed_over = 0
        if not has_answered(call) or (call.error and lane.is_down):
            lane.failures.append(call)
            if not self._expect_errors and is_refusing(lane.failures, not lane.on_trial, lane.is_down):
                self._refuse(lane)
        elif not self.refusal:
            lane.failures, lane.on_trial = [], False
        if not call.error:
            lane.is_down, lane.last_good = False, call
            if not lane.is_checking:
                lane.in_doubt.clear()
        self._release(job, cached=not call.error)
        if self._watch:
            self._watch(call)

    def _pass_over(self, job: Job, usd: float) -> None:
        """One expensive row, such as a PDF, should not end a run that has room for the others."""
        self.unmet_usd = min(self.unmet_usd, usd)
        lane = self._lane(job)
        lane.passed_over += 1
        if lane.passed_over >= _MAX_PASSED_OVER:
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

    def _refuse(self, lane: Lane) -> None:
        self.refusal = self.refusal or lane
        self.stop("refused")
