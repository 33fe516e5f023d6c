"""All that is not the paper: the footing, our additions, datasets, run folders and tools.

The paper is in the root's files. A wheel has those files in this package too.
"""

import os
import time
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

ROOT_MODULES = ("settings", "data", "model", "prompter", "evaluate", "train", "convert")
STARTED = time.time()

# By default torch's threads spin for long while they wait for one another, which is slow beside
# other programs. Here they soon sleep. torch reads this on import, so icap is imported first.
if not os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"}:
    os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "3000"}


def __getattr__(name: str) -> ModuleType:
    """Make `from icap import prompter` work in a checkout, where that module is in the root."""
    if name not in ROOT_MODULES:
        raise AttributeError(f"module 'icap' has no attribute {name!r}")
    return import_module(f"icap.{name}" if find_spec(f"icap.{name}") else name)
