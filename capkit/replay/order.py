"""Decide which calls to make, and which must wait for which, so that the replay does not make its own result."""

import random
from itertools import chain, zip_longest

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from capkit.apis.caching import SHORTEST_CACHED_BYTES
from capkit.apis.prompt import prompt_blocks
from capkit.apis.requests import has_signed_reasoning, model_of
from capkit.config import Config
from capkit.groups import grouped
from capkit.replay.prepare import routes_of
from capkit.runs.records import CallKey
from capkit.sample import Row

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
    understudy: int = 0  # how many first calls of its prefix failed before it took their place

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
            routes = routes_of(row, config)
            # Routes take turns to go first, so that none always finds a shared cache warm.
            first = (index + run) % max(len(routes), 1)
            for again in (0, 1) if row.id in repeated else (0,):
                jobs += [Job(row, route, run + again) for route in routes[first:] + routes[:first]]
    for rank, job in enumerate(jobs):
        job.rank = rank
    return jobs


def _in_order(rows: list[Row]) -> list[Row]:
    """The sample's order, with each conversation's turns by time and each workload's first row brought forward."""
    turns = grouped((row for row in rows if row.conversation is not None), lambda row: row.conversation)
    timed = {
        name: iter(sorted(group, key=lambda row: row.timestamp_s or 0))
        for name, group in turns.items()
        if all(row.timestamp_s is not None for row in group)
    }
    rows = [next(timed[row.conversation]) if row.conversation in timed else row for row in rows]
    # The first calls then try every workload, and one that a route refuses does not look like a dead route.
    openers: dict[str, Row] = {}
    seen: set[str | None] = set()
    for row in rows:
        if row.conversation is None or row.conversation not in seen:
            openers.setdefault(row.workload, row)
        seen.add(row.conversation)
    return [*openers.values(), *(row for row in rows if openers.get(row.workload) is not row)]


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


def link_jobs(jobs: list[Job], tagging: bool) -> dict[str, Overlap]:
    """Make each job wait for the first call of its prefix, the turn before it, and its own earlier run.

    Only the jobs given count, so after a resume each prefix is written once again before the rest read it.
    """
    prompts = _prompts(list({job.row.id: job.row for job in jobs}.values()), tagging)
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


def _prompts(rows: list[Row], tagging: bool) -> dict[str, Overlap]:
    first_with: dict[int, str] = {}
    prompts = {}
    for row in rows:
        prompt = prompts[row.id] = Overlap(None, 0, 0)
        blocks = prompt_blocks(row.api, row.request)
        # An unmarked row writes no entry for a marked one, nor a tagged row for one that goes untagged.
        marked, untagged = any(block.ttl_s for block in blocks), tagging and has_signed_reasoning(row.request)
        prefix = hash((model_of(row.request), marked, untagged))
        for block in blocks:
            steps = [(hash((prefix, block.digest)), block.size_bytes)]
            # Automatic caches also match the start of one long text whose end varies.
            if block.size_bytes > SHORTEST_CACHED_BYTES and (text := block.text):
                head = xxh3_64_intdigest(text[:SHORTEST_CACHED_BYTES].encode())
                steps.insert(0, (hash((prefix, head)), SHORTEST_CACHED_BYTES))
            for prefix, size_bytes in steps:
                if (leader := first_with.setdefault(prefix, row.id)) != row.id:
                    prompt.leader, prompt.shared_bytes = leader, prompt.size_bytes + size_bytes
            prompt.size_bytes += block.size_bytes
    return prompts
