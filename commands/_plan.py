"""The plan of a command: what it will borrow, train, recall and answer.

Training, `--from`, `--estimate` and the check of the disk all follow this one plan.
"""

import argparse
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from data import Dataset
from flags import rows_for
from rows import KINDS, Row
from runs import Run
from variant import Loan


@dataclass(frozen=True)
class Plan:
    """The work that is left. Whatever the run has finished, or can borrow, is skipped."""

    loan: Loan | None  # what a new variant copies from its base
    enhances: bool
    probes: bool  # whether the PLM's knowledge is still to be measured
    methods: list[str]  # the methods to train
    recalls: dict[str, list[str]]  # for each row, the splits to recall
    answers: list[str]  # the rows whose test questions are to be answered
    readers: list[str]  # the readers to train for those rows

    @property
    def trainings(self) -> list[str]:
        return ["enhance"] * self.enhances + self.methods + self.readers


def plan_command(
    run: Run, dataset: Dataset, args: argparse.Namespace, loan: Loan | None = None
) -> Plan:
    recalled, answered = rows_for(run.settings, dataset, args)
    return plan_stages(run, dataset, args.stage, args.method, recalled, answered, loan)


def plan_stages(
    run: Run,
    dataset: Dataset,
    stages: Collection[str],
    methods: Sequence[str] = (),
    recalled: Sequence[str] = (),
    answered: Sequence[str] = (),
    loan: Loan | None = None,
) -> Plan:
    """Compare what is wanted with what the run holds, or will hold once it has its loan."""
    finished = loan.trainings if loan else run.trained

    def holder(row: str) -> Run | None:
        """Return the run whose predictions for this row count. A new run has none of its own."""
        if loan:
            return loan.base if row in loan.rows else None
        return run if (run.path / "run.json").exists() else None

    def has_chains(row: str, split: str) -> bool:
        own = holder(row)
        return own is not None and own.predictions_path(row, split).exists()

    def has_answers(row: str) -> bool:
        own = holder(row)
        return own is not None and own.has_answers(row)

    recalls: dict[str, list[str]] = {}
    for row in map(Row.parse, recalled if "recall" in stages else ()):
        # A reader learns from the chains of the train and valid splits.
        needs_reader = str(row) in answered and not dataset.read_by_rule
        wanted = ["test", "valid", "train"] if needs_reader else ["test"]
        # The stopper's chains are cut from its method's, whenever those are recalled.
        cut = recalls.get(row.family, []) if KINDS[row.kind].cut else []
        if splits := [s for s in wanted if s not in cut and not has_chains(str(row), s)]:
            recalls[str(row)] = splits

    def is_recalled_again(row: Row) -> bool:
        return "test" in recalls.get(row.family if KINDS[row.kind].cut else str(row), [])

    rows = [Row.parse(row) for row in answered if "read" in stages]
    rows = [row for row in rows if is_recalled_again(row) or not has_answers(str(row))]
    readers = [row.reader for row in rows if row.family == "qa" or not dataset.read_by_rule]
    methods = [name for name in methods if "prompt" in stages and Row.parse(name).recalls]
    enhances = "enhance" in stages and "enhance" not in finished
    return Plan(
        loan,
        enhances,
        probes=enhances or ("enhance" in stages and not (loan.base if loan else run).known()),
        methods=[name for name in methods if name not in finished],
        recalls=recalls,
        answers=list(map(str, rows)),
        readers=[name for name in readers if name not in finished],
    )
