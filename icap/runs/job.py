"""One command's work on a run: the rows that it asks for, and what the folder still lacks."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass

from data import Dataset, for_training
from icap.checkpoints import Journal
from icap.errors import UserError, tell, warn
from icap.extras import Balanced, Pointer
from icap.files import write_json
from icap.rows import WITHOUT_RECALL, Row, method_names
from icap.runs.folder import Run
from prompter import METHODS
from settings import Settings


def methods_for(args: argparse.Namespace, dataset: Dataset, settings: Settings) -> list[Row]:
    """Expand `all`, without the methods that do not suit the data. Refuse one that is named."""
    plain = [e for e in (*dataset.examples, *dataset.extra) if len(e.triples) < len(e.facts)]
    offered = list(map(Row, method_names()))
    unfit = [row for row in offered if plain and issubclass(row.method, Pointer | Balanced)]
    if "all" in args.method:
        args.only_taught |= settings.enhances
        return [row for row in offered if row not in unfit]
    rows = [Row(f"{n}-single" if args.single_pass and n in METHODS else n) for n in args.method]
    for row in rows:
        if row not in offered:
            raise UserError(f"{row.family} has no single pass; name a baseline")
        if row in unfit:
            origin = plain[0].origin
            raise UserError(f"{row} learns from triples, but {origin} has a free-form fact")
    if args.only_taught and not METHODS.keys() & rows:
        raise UserError("--only-taught holds each step to a taught fact; name an iterative method")
    return list(dict.fromkeys(rows))


@dataclass
class Job:
    run: Run
    dataset: Dataset
    methods: list[Row]
    args: argparse.Namespace
    journal: Journal

    def __post_init__(self) -> None:
        """List the rows that the command recalls, those that it answers, and those with readers."""
        settings = self.run.settings
        self.examples = for_training(self.dataset, settings).splits  # Only these need chains.
        self.recalled: list[Row] = []
        for row in [*self.methods, Row("unprompted")]:
            if row.recalls:
                self.recalled += [row, *row.variants(settings, self.args.only_taught)]
        wanted = self.args.read_rows
        # The pointer answers best with its stopper, so its preset saves the time of other readers.
        pointer_alone = self.recalled == ["pointer", "pointer-stopper", "unprompted"]
        if settings.preset == "pointer" and pointer_alone:
            wanted = wanted or ["pointer-stopper", "qa"]

        for name in wanted or ():
            if name not in (*self.recalled, *WITHOUT_RECALL):
                choices = ", ".join(self.recalled)
                raise UserError(f"--read-rows has no {name}. Choose from: {choices}.")
        others = [*self.recalled, *(row for row in self.methods if row == "qa")]
        self.answered = [Row("oracle"), *(row for row in others if not wanted or row in wanted)]
        # On LoT, a rule turns a chain into the answer. `qa` has no chain for a rule to read.
        by_rule = self.dataset.splits["test"][0].hypernym
        self.with_reader = [row for row in self.answered if row == "qa" or not by_rule]

    def questions(self, split: str) -> list[str]:
        return [example.question for example in self.examples[split]]

    def to_train(self, stage: str) -> list[str]:
        """List the stage's unfinished trainings, if the command has that stage."""
        if stage not in self.args.stage:
            return []
        methods = [row.training for row in self.methods if row.recalls]
        readers = [row.reader for row in self.with_reader]
        names = {"enhance": ["enhance"], "prompt": methods, "read": readers}[stage]
        return [name for name in names if name not in self.run.trained]

    def lacks_knowledge(self) -> bool:
        return "enhance" in self.args.stage and not (self.run.path / "knowledge.json").exists()

    def save_knowledge(self, known: dict[str, bool]) -> None:
        self.run.note("knowledge")
        self.run.machine.write(lambda: write_json(self.run.path / "knowledge.json", known))
        self.warn_if_ignorant(known)

    def warn_if_ignorant(self, known: dict[str, bool]) -> None:
        if not known or self.run.settings.control or self.args.estimate:
            return
        # Of the facts that share a cloze, the PLM can say only one.
        clozes = {forms[-1] for forms in self.dataset.clozes.values()}
        if sum(known.values()) < len(clozes) / 2:
            warn(
                f"the PLM knows only {sum(known.values()) / len(known):.1%} of the facts. Enhance "
                "it for longer or, if it is another run's, use that run's data and --template."
            )

    def splits_for(self, row: Row) -> list[str]:
        """A row needs chains for the test split, and for the others if a reader learns on them."""
        return ["test", "valid", "train"] if row in self.with_reader else ["test"]

    def lacks_chains(self, row: str, split: str) -> bool:
        return row in self.recalled and not self.run.predictions_path(row, split).exists()

    def to_recall(self) -> Iterator[tuple[Row, list[str]]]:
        """Yield each row that lacks chains when its turn comes, with the splits that lack them."""
        for row in self.recalled if "recall" in self.args.stage else []:
            splits = [split for split in self.splits_for(row) if self.lacks_chains(row, split)]
            if splits:
                tell(f"{row}: recalling for {', '.join(splits)}")
                yield row, splits

    def chains(self, row: Row, split: str) -> list[list[str]]:
        return self.run.chains(row, split, self.examples[split])

    def to_answer(self) -> list[Row]:
        rows = self.answered if "read" in self.args.stage else []
        return [row for row in rows if not self.run.has_answers(row)]

    def require_earlier_stages(self) -> None:
        """Refuse now what would fail after hours, for lack of a stage that is left out."""
        needed = []
        if self.to_train("prompt") or "recall" in self.args.stage or "qa" in self.to_train("read"):
            needed.append("enhance")
        if "recall" in self.args.stage:
            needed += [row.training for row in self.methods if row.recalls]
        for name in needed:
            if name not in (*self.run.trained, *self.to_train("enhance"), *self.to_train("prompt")):
                self.run.require(name)
        if "recall" not in self.args.stage:
            for row in self.to_answer():
                if any(self.lacks_chains(row, split) for split in self.splits_for(row)):
                    raise UserError(
                        f"{self.run.path} has no chains for {row} yet. Run the recall stage too, "
                        "or leave that row out with --read-rows."
                    )
