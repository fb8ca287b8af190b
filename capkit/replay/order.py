"""Decide which calls to make, and which must wait for which, so that the replay does not make its own result."""

import random
from itertools import chain, zip_longest

from msgspec import Struct

from capkit.calls import CallKey, Row
from capkit.config import Config
from capkit.groups import grouped
from capkit.logs.draw import RUN_TURNS
from capkit.replay.prepare import routes_of, takes_tag
from capkit.runs import Run

MIN_REPEATED_ROWS = 5


class Job(Struct, eq=False):
    """One call to make. Jobs start in the order of `rank`, once nothing that they wait for is left."""

    row: Row
    route: str
    repeat: int
    rank: int = 0
    waits: int = 0
    followers: list["Job"] = []  # wait for this call's cache entry
    successors: list["Job"] = []  # come after it whatever happens: the next turn, the repeat
    failed_s: float = 0.0  # when its first attempt failed, in epoch seconds
    substitute: int = 0  # how many first calls of its prefix failed before it took their place

    @property
    def key(self) -> CallKey:
        """The call that this job makes."""
        return self.row.id, self.route, self.repeat

    def __lt__(self, other: "Job") -> bool:
        return self.rank < other.rank


def plan_jobs(rows: list[Row], config: Config, runs: int, repeat: bool) -> list[Job]:
    """Every call of the run, in order, with the routes interleaved."""
    repeated = _repeated_ids(rows, config) if repeat and runs == 1 else set()
    jobs = []
    for run in range(runs):
        for index, row in enumerate(_in_order(rows)):
            routes = list(routes_of(row, config))
            # Routes take turns to go first, so that none always finds a shared cache warm.
            first = (index + run) % max(len(routes), 1)
            for again in (0, 1) if row.id in repeated else (0,):
                jobs += [Job(row, route, run + again) for route in routes[first:] + routes[:first]]
    for rank, job in enumerate(jobs):
        job.rank = rank
    return jobs


def _in_order(rows: list[Row]) -> list[Row]:
    """Workloads take turns, a few consecutive turns of a conversation at a time.

    Any first part of a run then shows how every workload is cached, and one that a route refuses does not look like a
    dead route. Within a workload the sample's order stands, except that a conversation's turns go by time.
    """
    workloads: dict[str, list[list[Row]]] = {}
    for turns in grouped(rows, lambda row: (row.conversation is None and row.id, row.conversation)).values():
        if all(row.timestamp_s is not None for row in turns):
            turns.sort(key=lambda row: row.timestamp_s or 0)
        runs = [turns[start : start + RUN_TURNS] for start in range(0, len(turns), RUN_TURNS)]
        workloads.setdefault(turns[0].workload, []).extend(runs)
    rounds = [[turns for turns in runs if turns] for runs in zip_longest(*workloads.values())]
    return [row for runs in rounds for row in chain.from_iterable(zip_longest(*runs)) if row]


def _repeated_ids(rows: list[Row], config: Config) -> set[str]:
    """A seeded subset that takes from each workload in turn."""
    workloads = grouped(random.Random(config.replay.seed).sample(rows, len(rows)), lambda row: row.workload)
    count = max(MIN_REPEATED_ROWS, round(config.replay.repeat_share * len(rows)), min(len(workloads), 20))
    in_turn = [row.id for row in chain.from_iterable(zip_longest(*workloads.values())) if row]
    return set(in_turn[:count])


class Overlap(Struct):
    """What ordering and the spending forecast need to know of a row's prompt."""

    leader: str | None  # the first earlier row that shares its longest shared prefix
    size_bytes: int
    shared_bytes: int


def link_jobs(jobs: list[Job], run: Run, config: Config) -> dict[str, Overlap]:
    """Make each job wait for the first call of its prefix, the turn before it, and its own earlier run.

    Only the jobs given count, so after a resume each prefix is written once again before the rest read it.
    """
    prompts = _overlaps(list({job.row.id: job.row for job in jobs}.values()), run, config)
    latest: dict[tuple[str, str], Job] = {}
    first: dict[tuple[str | None, str], Job] = {}
    last_turn: dict[tuple[str | None, str, int], Job] = {}
    for job in jobs:
        earlier = latest.get((job.row.id, job.route))
        turn = last_turn.get((job.row.conversation, job.route, job.repeat))
        leader = None if earlier else first.get((prompts[job.row.id].leader, job.route))
        for before in {earlier, turn}:
            if before:
                before.successors.append(job)
                job.waits += 1
        if leader and leader is not turn:
            leader.followers.append(job)
            job.waits += 1
        latest[job.row.id, job.route] = job
        first.setdefault((job.row.id, job.route), job)
        if job.row.conversation is not None:
            last_turn[job.row.conversation, job.route, job.repeat] = job
    return prompts


def _overlaps(rows: list[Row], run: Run, config: Config) -> dict[str, Overlap]:
    parent, size_bytes = run.trace.parent.tolist(), run.trace.size_bytes.tolist()
    ends = zip(run.trace.calls["end"].tolist(), map(any, run.trace.calls["markers"].tolist()), strict=True)
    prompts = dict(zip((row.id for row in run.rows), ends, strict=False))
    first_with: dict[tuple[int, bool, bool], str] = {}
    overlaps = {}
    for row in rows:
        (end, marked), tagged = prompts[row.id], takes_tag(row, config)
        # An unmarked row writes no entry for a marked one, nor a tagged row for one that goes untagged.
        prefix = end
        while prefix and first_with.setdefault((prefix, marked, tagged), row.id) == row.id:
            prefix = parent[prefix]
        overlaps[row.id] = Overlap(first_with.get((prefix, marked, tagged)), size_bytes[end], size_bytes[prefix])
    return overlaps
