"""This process's place among those that torchrun has started.

Job scripts often export RANK or WORLD_SIZE for other programs, so those count only under torchrun.
"""

import os


def launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def rank() -> int:
    return int(os.environ["RANK"]) if launched() else 0


def local_rank() -> int:
    return int(os.environ["LOCAL_RANK"]) if launched() else 0


def processes() -> int:
    return int(os.environ["WORLD_SIZE"]) if launched() else 1
