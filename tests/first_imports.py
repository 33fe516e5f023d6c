"""Imports each released name into a program that has loaded none of our modules yet.

The argument is the prefix of the modules: nothing for a checkout, "icap." for an installed copy.
"""

import importlib
import json
import sys
from pathlib import Path

prefix, wanted = sys.argv[1], {}
for snapshot in Path(__file__).with_name("released").glob("*.json"):
    for path in json.loads(snapshot.read_text())["names"]:
        module, name, *_ = path.split(".")
        wanted.setdefault(module, set()).add(name)
ours = {"icap", "commands", "_support", *wanted}


def fresh(module):
    for loaded in [name for name in sys.modules if name.partition(".")[0] in ours]:
        del sys.modules[loaded]
    return importlib.import_module(prefix + module)


for module in wanted.keys() - {"bench", "peers"}:  # These two are not installed.
    for moved in wanted[module] - vars(fresh(module)).keys():
        getattr(fresh(module), moved)
print("all imported")
