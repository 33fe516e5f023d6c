"""Types for argparse, which refuse a number that is out of range."""

import argparse
import math
from collections.abc import Callable
from typing import Any


def number(kind: type, least: float, below: float = math.inf) -> Callable[[str], Any]:
    """Return an argparse type for a number that is at least `least`, and below `below`."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not least <= value < below:
            bound = f" and below {below}" if below < math.inf else ""
            raise argparse.ArgumentTypeError(f"must be at least {least}{bound}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse uses it in "invalid int value".
    return parse


COUNT = number(int, 0, 2**63)
POSITIVE = number(int, 1, 2**63)
REAL = number(float, 0)
