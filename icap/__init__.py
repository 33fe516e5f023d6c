"""All that is not the paper: the footing, our additions, datasets, run folders and reports.

The paper is in the root's six files. A wheel has those files in this package too.
"""

import os
from importlib import import_module
from types import ModuleType

from icap import imports, shadowing
from icap.shadowing import ROOT_MODULES

# By default torch's threads spin for long while they wait for one another, which is slow beside
# other programs. Here they soon sleep. torch reads this on import, so icap is imported first.
if not os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"}:
    os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "3000"}
shadowing.avoid()
imports.watch()


def __getattr__(name: str) -> ModuleType:
    """Make `from icap import prompter` work in a checkout, where that module is in the root."""
    if name not in ROOT_MODULES:
        raise AttributeError(f"module 'icap' has no attribute {name!r}")
    return import_module(f"icap.{name}" if name in shadowing.PACKAGED else name)
