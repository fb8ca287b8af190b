"""A provider that keeps its own bill and its own rate limit, behind gateways that misreport."""

import asyncio
import random
import time
from collections import defaultdict

from aiohttp import web
from scripted import message

USD_A_TOKEN = {"input": 3e-6, "read": 0.3e-6, "write": 3.75e-6, "output": 15e-6}


class Billing:
    """Answers `scripted.request_body` requests. The switches describe the route named `gateway`."""

    def __init__(self, seed=0, keeps=None, zeroes=False, breaks_cache=False, inflates=1.0, pads="system", fails=0.0):
        self.usd, self._cached, self._chance = 0.0, set(), random.Random(seed)
        self.keeps, self.zeroes, self.breaks_cache = keeps, zeroes, breaks_cache
        self.inflates, self.pads, self.fails = inflates, pads, fails

    async def __call__(self, request, seen):
        is_gateway, system = seen.route == "gateway", seen.body["system"][0]["text"]
        tokens = {"system": len(system) // 4, "question": len(str(seen.body["messages"])) // 4}
        if is_gateway:
            tokens[self.pads] += round((self.inflates - 1) * sum(tokens.values()))
        is_hit = system in self._cached and not (is_gateway and self.breaks_cache)
        self._cached.add(system)
        read, written = (tokens["system"], 0) if is_hit else (0, tokens["system"])
        output = self._chance.randint(1, seen.body["max_tokens"])
        billed = {"input": tokens["question"], "read": read, "write": written, "output": output}
        self.usd += sum(USD_A_TOKEN[kind] * count for kind, count in billed.items())
        await asyncio.sleep(self._chance.random() / 500)
        if is_gateway and self._chance.random() < self.fails:
            return web.Response(status=self._chance.choice([400, 500, 502, 503]), headers={"retry-after-ms": "1"})
        usage = {"input_tokens": billed["input"], "output_tokens": output}
        usage |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        if is_gateway and self.keeps is not None:
            usage = {name: count * (name in self.keeps) for name, count in usage.items()}
            usage = {name: count for name, count in usage.items() if name in self.keeps or self.zeroes}
        return web.json_response(message() | {"usage": usage})


class Limited:
    """Token buckets for requests and input tokens, on some routes, with an honest Retry-After."""

    def __init__(self, answer, minute_s, routes=("direct", "gateway"), requests=50, tokens=40_000):
        self.answer, self.minute_s, self.routes = answer, minute_s, routes
        self.limits = {"requests": requests, "tokens": tokens}
        self.used = defaultdict(lambda: dict.fromkeys(self.limits, 0))
        self.turned_away = 0
        self._buckets = defaultdict(lambda: (time.monotonic(), dict(self.limits)))

    async def __call__(self, request, seen):
        if seen.route in self.routes:
            (then_s, left), now_s = self._buckets[seen.route], time.monotonic()
            left = {
                k: min(limit, left[k] + limit * (now_s - then_s) / self.minute_s) for k, limit in self.limits.items()
            }
            needs = {"requests": 1, "tokens": len(seen.raw) // 4}
            wait_s = max((needs[k] - left[k]) / limit * self.minute_s for k, limit in self.limits.items())
            if wait_s > 0:
                self.turned_away += 1
                whole_seconds = -(-wait_s * 60 // self.minute_s)  # as providers round it, on the scaled clock
                headers = {"retry-after": f"{whole_seconds * self.minute_s / 60:.4f}"}
                return web.json_response({"error": {"type": "rate_limit_error"}}, status=429, headers=headers)
            self._buckets[seen.route] = now_s, {k: left[k] - needs[k] for k in left}
            self.used[seen.route] = {k: self.used[seen.route][k] + needs[k] for k in left}
        return await self.answer(request, seen)

    @property
    def least_s(self):
        """The shortest time in which the limit would have let these calls through."""
        return self.minute_s * max(
            used[k] / limit - 1 for used in self.used.values() for k, limit in self.limits.items()
        )
