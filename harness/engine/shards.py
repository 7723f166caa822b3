"""Splitting architectures over workers and machines by cost."""

import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path

COSTS = Path(__file__).with_name("costs.json")
"""Seconds for each architecture at the `ci` profile. Only the proportions matter."""

_UNMEASURED = 10.0


@cache
def _costs() -> dict[str, float]:
    return json.loads(COSTS.read_text(encoding="utf-8"))


def measured_keys() -> list[str]:
    return list(_costs())


def cost(key: str) -> float:
    return _costs().get(key, _UNMEASURED)


def dearest_first(keys: Iterable[str]) -> list[str]:
    return sorted(keys, key=lambda key: (-cost(key), key))


def share(keys: Iterable[str], index: int, count: int) -> list[str]:
    """Shard `index` (from 1) of `count`: each key in turn goes to the shard with the least work so far."""
    ordered = dearest_first(keys)
    shards: list[list[str]] = [[] for _ in range(min(count, len(ordered)))]
    for key in ordered:
        min(shards, key=lambda shard: sum(map(cost, shard))).append(key)
    return shards[index - 1] if index <= len(shards) else []
