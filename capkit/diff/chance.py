"""Tell a steady difference from one that two calls to the same model would show anyway."""

import math

UNLIKELY = 0.01  # below this a difference is not called noise
BEYOND_DOUBT = 0.001  # below this it may be called a loss
NEVER_DELIVERED = 5  # as may something that the baseline gave this often and the route never


def chance(one_way: int, other_way: int) -> float:
    """Return how often a fair coin splits the differing pairs at least this unevenly (a one-sided sign test)."""
    total = one_way + other_way
    if total > 200:
        return math.erfc((one_way - other_way - 1) / math.sqrt(2 * total)) / 2
    return sum(math.comb(total, heads) for heads in range(one_way, total + 1)) / float(2**total)


def is_sure(lacking: int, gained: int, of: int, varies: bool = False) -> bool:
    """Say whether the route is at fault: it lacks something in `lacking` of `of` pairs, and gains it in `gained`."""
    if gained or varies:  # the model is seen to be erratic, and then every part of its answer is a chance to be wrong
        return chance(lacking, gained) < BEYOND_DOUBT / 10
    return chance(lacking, 0) < BEYOND_DOUBT or lacking == of >= NEVER_DELIVERED
