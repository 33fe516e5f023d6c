"""Helpers for lists."""

import random
from collections.abc import Iterable, Sequence
from typing import TypeVar

from icap.errors import UserError

Item = TypeVar("Item")


def listed(items: Iterable[Item], what: str) -> list[Item]:
    """Return the items as a list. A string is refused, as it would be read letter by letter."""
    if isinstance(items, str):
        raise UserError(f"{what} must be a list, not a string. Write [{items[:40]!r}] for one.")
    return list(items)


def chunks(items: Sequence[Item], size: int) -> list[list[Item]]:
    return [list(items[i : i + size]) for i in range(0, len(items), size)]


def sample(items: Sequence[Item], size: int, seed: str) -> list[Item]:
    """Draw `size` items, or for 0 all, in their order. A larger sample holds every smaller one."""
    order = list(range(len(items)))
    random.Random(seed).shuffle(order)
    return [items[i] for i in sorted(order[: size or None])]
