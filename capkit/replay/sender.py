"""Send jobs concurrently, in their order and under the cap, recording each call as it ends."""

import asyncio
import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from heapq import heapify, heappop, heappush

import aiohttp
from msgspec.structs import replace

from capkit.apis.requests import is_streamed, model_of
from capkit.calls import Call
from capkit.config import Config
from capkit.replay.budget import Budget, charge_usd, worst_usd
from capkit.replay.order import Job
from capkit.replay.prepare import body_for
from capkit.replay.refusals import TRIAL_CALLS, has_answered, is_refusing, reason, retry_after_s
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
        self._overrun_usd: dict[str, float] = defaultdict(float)  # the most that a route charged above a worst case

    def stop(self, why: str) -> None:
        """Start nothing more, and let the calls in flight finish: they are paid for."""
        self.stopped = self.stopped or why
        self._halt.set()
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
        if error := next(filter(None, errors), None):
            raise error
        if self.unmet_usd < math.inf:
            self.stop("cap")
        if not self.stopped and (silent := [route for route in self._on_trial if self._failures[route]]):
            self._refuse(silent[0])
        if self.stopped:
            void = self._failures[self.refusal[0]] if self.refusal else []
            self._writer.note(Entry(stopped=self.stopped, void=[call.key for call in void]))

    async def _work(self, session: aiohttp.ClientSession, threads: ThreadPoolExecutor) -> None:
        while job := await self._next_job():
            try:
                if call := await self._send(job, session, threads):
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

    async def _send(self, job: Job, session: aiohttp.ClientSession, threads: ThreadPoolExecutor) -> Call | None:
        """Make one call, with its retries. None if the cap or a stop kept it from an outcome."""
        await self._take_a_turn()
        settings, api = self._config.replay, self._config.routes[job.route].api
        body, _, tagged = body_for(job.row, job.route, self._config, self._tags.get(job.route))
        pieces = serialise(body)
        data = b"".join(pieces)
        model = model_of(body)
        rates = self._run.prices[job.route].get(model or "")
        bound_usd = worst_usd(body, data, rates)
        exchange = Exchange(
            job.row.id,
            job.route,
            job.repeat,
            self._run.starts,
            model,
            is_streamed(body),
            tagged,
            self._writer.store(pieces),
        )
        while True:
            reserved_usd = bound_usd + self._overrun_usd[job.route]
            if not await self.budget.reserve(reserved_usd):
                self._pass_over(job, reserved_usd)
                return None
            charged_usd = 0.0
            try:
                if self.stopped:
                    return None
                charged_usd = reserved_usd
                await attempt(exchange, self._endpoints[job.route], job.row.headers, data, session, threads, settings)
                exchange.attempts.append(exchange.failure or exchange.status or 0)
                call = read_call(exchange, job.row, api)
                charged_usd = charge_usd(call, body, data, rates)
                self._overrun_usd[job.route] = max(self._overrun_usd[job.route], charged_usd - bound_usd)
                # A route that has never been reached is more likely misspelt than busy.
                unreached = call.error == "connection_failed" and job.route in self._on_trial
                tries, retries = len(exchange.attempts), min(settings.retries, 1) if unreached else settings.retries
                wait_s = retry_after_s(call, tries) if tries <= retries else None
                if wait_s is None:
                    if call.error:
                        self._last_reason[job.route] = reason(call, exchange.text)
                    return replace(call, offset=self._writer.record(exchange))
            finally:
                self.budget.settle(reserved_usd, charged_usd)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._halt.wait(), wait_s)

    async def _take_a_turn(self) -> None:
        """Start one call in each round of the loop. In a crowd, each one's clock would run while the rest prepare."""
        async with self._turn:
            await asyncio.sleep(0)

    def _finish(self, job: Job, call: Call) -> None:
        self.calls.append(call)
        self._passed_over[job.route] = 0
        failures = self._failures[job.route]
        if not has_answered(call):
            failures.append(call)
            if not self._expect_errors and is_refusing(failures, job.route not in self._on_trial):
                self._refuse(job.route)
        elif not self.refusal:
            failures.clear()
            self._on_trial.discard(job.route)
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
