"""What logged calls cost, and would have cost at the same times under another way of caching."""

from math import nan

import numpy as np
from msgspec.structs import replace

from capkit.cache.calls import Seen
from capkit.cache.outcomes import CHANGED, FAILURES, NEVER_ASKED, delivers
from capkit.cache.prefixes import PrefixCache
from capkit.cost.model import Scenario
from capkit.cost.profiles import Floats
from capkit.prices import cost_usd, token_prices


class WhatIf:
    """One route's calls in order of time. Every method gives USD for each call, NaN where it cannot be priced."""

    def __init__(self, calls: list[Seen]) -> None:
        self.calls = calls
        table = np.full((len(calls), 7), nan)
        for place, call in enumerate(calls):
            usage = call.usage
            plain = usage.uncached()
            if call.rates is None or (uncached_usd := cost_usd(plain, call.rates)) is None:
                continue
            if usage.long_write_tokens is None and call.ask.long_size:  # billed as asked, though usage does not say
                usage = replace(usage, long_write_tokens=round(call.written * call.ask.long_size / call.ask.size))
            price = token_prices(call.rates, usage.input_tokens or 0, usage.premiums)
            billed = (price.read, price.write, price.long_write)
            if call.ask.rule.any_prefix:
                billed = (price.read, price.input, price.input)
            # Where the provider counted what it stored, that is a better scale than the prompt's bytes.
            counted = call.ask.size and call.written + call.read and not call.ask.rule.automatic
            exact = counted and delivers(call) and call.outcome not in FAILURES and usage.cache_write_tokens is not None
            actual_usd = cost_usd(usage, call.rates)
            table[place] = (
                nan if actual_usd is None else actual_usd,
                uncached_usd,
                (call.read + call.written) / call.ask.size if exact else call.tokens(1),
                *(nan if each is None else (each - price.input) * call.rates.fee_factor for each in billed),
                call.read,
            )
        self.actual: Floats = table[:, 0]
        self.uncached: Floats = table[:, 1]
        self._per_byte, self._read_tokens = table[:, 2], table[:, 6]
        self._beyond_input = table[:, 3:6]  # what a token read, written and written for long costs beyond a plain one

    def delivered(self, scenario: Scenario, denser: float = 1.0, mended: bool = False) -> Floats:
        """With everything delivered as asked, on traffic `denser` times as dense.

        If `mended`, calls that never asked mark the end of their tools and system prompt, and those whose prompt
        changed share one prefix with the rest of their workload.
        """
        sizes = np.zeros((len(self.calls), 3))  # read, stored, stored for long
        cache = PrefixCache(self.calls[0].ask.rule.refresh if scenario.refresh is None else scenario.refresh)
        for place, call in enumerate(self.calls):
            ask, rule, head = call.ask, call.ask.rule, call.prompt.head_size
            if mended and call.outcome == NEVER_ASKED and call.tokens(head) >= rule.min_tokens:
                ask = replace(ask, keys=[call.prompt.head_key], sizes=[head], ttls_s=[rule.ttl_s], size=head)
            elif mended and call.outcome == CHANGED:
                ask = replace(ask, keys=[hash(call.workload)], sizes=[call.shared_size], ttls_s=[max(ask.ttls_s)])
            if not ask.size:
                continue
            long_size, chosen_s = ask.long_size, None
            if scenario.lifetime:
                long = scenario.lifetime == "long" and rule.long_ttl_s
                long_size, chosen_s = (ask.size, long) if long else (0, rule.ttl_s)
            ttls_s = [(chosen_s or ttl_s) * denser if ttl_s else 0 for ttl_s in ask.ttls_s]
            live = cache.visit(call.time_s or 0, ask.keys, ttls_s)[0]
            sizes[place] = (min(ask.sizes[live - 1], ask.size) if live else 0, ask.size, long_size)
        read, stored, long_stored = sizes.T * self._per_byte
        long_written = np.maximum(0, long_stored - read)
        tokens = np.column_stack([read, stored - read - long_written, long_written])
        return self.uncached + np.where(tokens > 0, tokens * self._beyond_input, 0).sum(axis=1)

    def all_read(self) -> Floats:
        """With every prefix that asked for caching read from the cache."""
        stored = np.array([call.ask.size for call in self.calls]) * self._per_byte
        return self.uncached + np.maximum(stored, self._read_tokens) * self._beyond_input[:, 0]
