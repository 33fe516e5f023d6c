"""Asking a saved run new questions, from `evaluate.load` or with `evaluate.py --ask`."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import overload

import torch

import devices
from _support.text import clean_text
from _support.typed import Speller
from attention import describe_step
from data import Chains, parse_triple
from devices import Machine
from errors import UserError
from evaluate import _read, recall_chains
from prompter import Method
from results import Reply, showcase
from rows import Row, Scope
from runs import Run

# A reader takes questions and their chains, and returns a citation and an answer for each.
_Reader = Callable[[list[str], Chains], list[tuple[str, str]]]


@dataclass(frozen=True)
class Reasoner:
    """The method and the reader of one row of a saved run, ready for questions."""

    method: Method
    kind: str
    scope: Scope
    read: _Reader | None  # It is None if the read stage has not run.
    machine: Machine
    taught: Collection[str]
    spell: Callable[[str], str] = str  # It mends a typed question's letter case and final mark.

    @overload
    def ask(self, question: str) -> Reply: ...
    @overload
    def ask(self, question: list[str]) -> list[Reply]: ...
    def ask(self, question: str | Iterable[str]) -> Reply | list[Reply]:
        """Answer one question, or a list of questions in batches."""
        if isinstance(question, str):
            return self.ask_all({"--ask": question})[0]
        return self.ask_all({f"question {n}": text for n, text in enumerate(question, 1)})

    def ask_all(self, by_origin: dict[str, str]) -> list[Reply]:
        """Answer each question. Its key, such as "FILE, line 3", names it in an error message."""
        method, typed, questions, replies = self.method, [], [], []
        for origin, question in by_origin.items():
            typed.append(clean_text(question, "the question", origin))
            questions.append(self.spell(typed[-1]))
            if not method.fits((questions[-1],)):
                raise UserError(f"{origin}: the question is too long for this run's models")
        chains = recall_chains(method, questions, self.scope, self.kind, self.machine)
        readings = self.read(questions, chains) if self.read else None
        for i, (question, chain) in enumerate(zip(questions, chains, strict=True)):
            citation, answer = readings[i] if readings else ("", None)
            describe = partial(describe_step, method, question, chain, taught=self.taught)
            with self.machine.autocast():
                steps = [describe(j) for j in range(len(chain.facts))]
            unknown = method.tokenizer.unknown_words(question)
            replies.append(Reply(typed[i], chain.facts, answer, steps, unknown, citation))
        return replies


def load(
    path: str | Path, row: str | None = None, device: str | None = None, dtype: str | None = None
) -> Reasoner:
    """Open a run folder. By default this takes iCAP with its stopper, on the best device."""
    run = Run.open(path)
    device = devices.device_for(run.settings.preset, device)
    run.machine = Machine.on(device, dtype or dtype_for(run, device))
    run.warn_if_source_changed()
    return reasoner_for(run, row, reasking=False)


def dtype_for(run: Run, device: str | None) -> str | None:
    """Return the dtype that the run last used on this kind of device, unless the GPU lacks it."""
    default = Machine.on(device)
    lacks_bf16 = default.dtype == torch.float16
    own = run.dtypes.get(default.device.type)
    return None if own == "bfloat16" and lacks_bf16 else own


def reasoner_for(run: Run, name: str | None, reasking: bool) -> Reasoner:
    row = Row.parse(showcase(run, name))
    if reasking:
        check_reask(run.relations)
        if row.training != row.family:
            raise UserError("--reask works between the steps of a chain; name an iterative row")
        if not row.kind and Row(row.family, "reask").reader in run.trained:
            row = Row(row.family, "reask")
    read = reader_for(run, str(row)) if row.reader in run.trained or run.rule(str(row)) else None
    method, scope = run.load(row.training), run.scope(reasking)
    triples = filter(None, (parse_triple(fact, run.relations) for fact in run.taught()))
    # With a film called "The Director", "the director" must still mean the relation.
    names = (
        t.subject for t in triples if t.subject.lower().removeprefix("the ") not in run.relations
    )
    spell = Speller(method.tokenizer, names, run.gold(1)[0].question)
    return Reasoner(method, row.kind, scope, read, run.machine, run.taught(), spell)


def reader_for(run: Run, row: str) -> _Reader:
    if rule := run.rule(row):
        return lambda questions, chains: [("", a) for a in map(rule, questions, map(list, chains))]
    return partial(_read, run.load(Row.parse(row).reader), scope=run.scope(), machine=run.machine)


def check_reask(relations: list[str]) -> None:
    if not relations:
        raise UserError(
            "--reask masks the object of 'OBJECT is RELATION of SUBJECT', but this dataset's "
            "facts are free-form sentences, not triples"
        )
