"""One command's work on a run: what it asks for, and which of that the folder still lacks."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass

from data import Dataset
from icap.checkpoints import Journal
from icap.errors import UserError, tell, warn
from icap.extras import Pointer, reasking
from icap.files import write_json
from icap.rows import KINDS, WITHOUT_RECALL, Row, method_names
from icap.runs.folder import Run
from prompter import METHODS, Chain


def methods_for(args: argparse.Namespace, dataset: Dataset) -> list[Row]:
    """Expand `all`, without the methods that do not suit the data. Refuse one that is named."""
    free = [e for e in (*dataset.examples, *dataset.extra) if len(e.triples) < len(e.facts)]
    offered = list(map(Row, method_names()))
    unfit = [row for row in offered if free and issubclass(row.method, Pointer)]
    if args.reask:
        reasking.require_triples(bool(dataset.relations))
    if "all" in args.method:
        args.reask = bool(dataset.relations)
        return [row for row in offered if row not in unfit]
    rows = [Row(f"{n}-single" if args.single_pass and n in METHODS else n) for n in args.method]
    for row in rows:
        if row not in offered:
            raise UserError(f"{row.family} has no single pass; name a baseline")
        if row in unfit:
            raise UserError(f"{row} learns from triples, but {free[0].origin} has a free-form fact")
    if args.reask and not METHODS.keys() & rows:
        raise UserError("--reask works between the steps of a chain; name an iterative method")
    return list(dict.fromkeys(rows))


@dataclass
class Job:
    run: Run
    dataset: Dataset
    methods: list[Row]
    args: argparse.Namespace
    journal: Journal

    def __post_init__(self) -> None:
        """List the rows that the command recalls, and the rows that it answers."""
        settings, wanted, rows = self.run.settings, self.args.read_rows, []
        for row in (row for row in self.methods if row.recalls):
            rows += [row, *row.variants(settings, self.args.reask)]
        # The pointer answers best with its stopper, so its preset saves the time of other readers.
        if settings.preset == "pointer" and rows == ["pointer", "pointer-stopper"]:
            wanted = wanted or ["pointer-stopper", "qa"]
        self.recalled = rows = [*rows, Row("unprompted")]
        if unknown := {*(wanted or ())} - {*rows, *WITHOUT_RECALL}:
            raise UserError(f"--read-rows has no {min(unknown)}. Choose from: {', '.join(rows)}.")
        others = [*rows, *(row for row in self.methods if row == "qa")]
        self.answered = [Row("oracle"), *(row for row in others if not wanted or row in wanted)]
        # On LoT, a rule turns a chain into the answer. `qa` has no chain for a rule to read.
        by_rule = self.dataset.splits["test"][0].hypernym
        self.with_reader = [row for row in self.answered if row == "qa" or not by_rule]

    def questions(self, split: str) -> list[str]:
        return [example.question for example in self.dataset.splits[split]]

    def to_train(self, stage: str) -> list[str]:
        """List the stage's unfinished trainings, if the command has that stage."""
        methods = [row.training for row in self.methods if row.recalls]
        readers = [row.reader for row in self.with_reader]
        names = {"enhance": ["enhance"], "prompt": methods, "read": readers}[stage]
        return [name for name in names if stage in self.args.stage and name not in self.run.trained]

    def lacks_knowledge(self) -> bool:
        return "enhance" in self.args.stage and not self.run.known()

    def save_knowledge(self, known: dict[str, bool]) -> None:
        self.run.machine.write(lambda: write_json(self.run.path / "knowledge.json", known))
        expected = self.run.settings.control or self.args.estimate
        if sum(known.values()) < len(known) / 2 and not expected:
            warn(
                f"the PLM knows only {sum(known.values()) / len(known):.1%} of the facts. Enhance "
                "it for longer or, if it is another run's, use that run's data and --template."
            )

    def to_recall(self) -> Iterator[tuple[Row, str]]:
        """Yield each row and split that lacks chains. A row with a reader needs all the splits."""
        for row in self.recalled if "recall" in self.args.stage else ():
            for split in ["test", "valid", "train"] if row in self.with_reader else ["test"]:
                if not self.run.predictions_path(row, split).exists():
                    tell(f"{row}: recalling the {split} split")
                    yield row, split

    def save_chains(self, row: Row, split: str, chains: list[Chain]) -> None:
        """Save a row's chains, and first those of the rows that are cut from them."""
        run, questions = self.run, self.questions(split)
        for other in row.variants(run.settings):
            if (cut := KINDS[other.kind].cut) and not run.predictions_path(other, split).exists():
                run.save_predictions(other, split, questions, [*map(cut, chains)])
        run.save_predictions(row, split, questions, chains)

    def to_answer(self) -> list[Row]:
        rows = self.answered if "read" in self.args.stage else []
        return [row for row in rows if not self.run.has_answers(row)]
