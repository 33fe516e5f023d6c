"""Asking a saved run new questions, from `evaluate.load` or with `evaluate.py --ask`."""

import argparse
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import regex

import evaluate
from data import JOINER, Cloze, Context
from icap.errors import UserError, printable, warn
from icap.files import Record, clean_text, read_lines, tidy
from icap.rows import Output, Row
from icap.runs import Run
from icap.tokenizer import TOKEN
from prompter import Chain, next_facts


def main(args: argparse.Namespace) -> Output:
    questions = read_lines(args.ask_file) if args.ask_file else {"--ask": args.ask}
    reasoner = Reasoner(
        Run.open(args.runs[0]).on(args.device, args.dtype), args.row, args.only_taught
    )
    replies = reasoner.reply_to(questions)
    cautions = {"cautions": reasoner.cautions} if reasoner.cautions else {}
    return [reply.record() | cautions for reply in replies], [
        *map(str, replies),
        *reasoner.cautions,
    ]


@dataclass(frozen=True)
class Reply:
    """What a run says to a question. Printed, it shows the chain step by step."""

    question: str
    read_as: str  # the question that the models read
    facts: list[str]
    answer: str | None  # It is None if the read stage has not run.
    steps: list[Record]  # each fact, with what is known about how it came
    unknown: list[str]  # the question's words that the PLM has no token for

    @property
    def doubts(self) -> list[str]:
        """Why the answer may be wrong: it rests on an unknown word, or on a doubtful fact."""
        doubts = [f"The run does not know the word {word}." for word in dict.fromkeys(self.unknown)]
        needed = Chain(self.facts, [step.get("stop", 0.0) for step in self.steps]).stopped()
        marks = enumerate(map(_doubt, self.steps[: len(needed.facts)]), 1)
        doubts += [f"Fact {number} was {mark}." for number, mark in marks if mark]
        return doubts if self.facts else [*doubts, "No fact was recalled."]

    def record(self) -> Record:
        """Return a line in the format of predictions."""
        record = {"question": self.question, "recalled": self.facts, "answer": self.answer}
        record["read_as"] = self.read_as if self.read_as != self.question else None
        optional: Record = record | {"doubts": self.doubts or None, "steps": self.steps}
        return {key: value for key, value in optional.items() if value is not None}

    def __str__(self) -> str:
        lines = [self.question]
        if self.read_as != self.question:
            lines.append(f"Read as: {self.read_as}")
        for number, step in enumerate(self.steps, 1):
            lines.append(
                f"  {number}. {step['fact']}" + (f"  ({_doubt(step)})" if _doubt(step) else "")
            )
            if "cloze" in step:
                lines.append(f"     asked: {step['cloze']}")
        answer = "none, as the read stage has not run" if self.answer is None else self.answer
        doubts = f"  (Doubtful. {' '.join(self.doubts)})" if self.doubts else ""
        return printable("\n".join([*lines, f"Answer: {answer}{doubts}"]))


def _doubt(step: Record) -> str:
    if step.get("taught") is False:
        return "never taught"
    return "not the PLM's own choice" if step.get("forced") else ""


class Reasoner:
    """The method and the reader of one row of a saved run. It recalls and reads as the run did."""

    def __init__(self, run: Run, name: str | None, only_taught: bool = False) -> None:
        row = run.choose_row(name, run.usable_rows())
        if only_taught and row.kind == "single":
            raise UserError("--only-taught holds each step to a taught fact; name an iterative row")
        if only_taught and Row(f"{row}-taught").reader in run.trained:
            row = Row(f"{row}-taught")
        self.run = run
        self.row = row
        self.kind = "taught" if only_taught else row.kind
        self.machine = run.machine
        parts = run.parts()
        self.method = run.load(row.training, parts)
        self.reader = run.load(row.reader, parts) if row.reader in run.trained else None
        self.scope = run.scope(self.method.parts)
        self.taught = self.scope.taught if run.settings.enhances else ()
        triples = filter(None, (parts.template.parse(fact, run.relations) for fact in self.taught))
        names = [name for triple in triples for name in (triple.subject, triple.object)]
        self.spell = Speller(run.questions(), names, parts.tokenizer.has_whole_words)
        self.cautions = run.code_cautions(runs_a_model=True)

    def ask(self, question: str | Iterable[str]) -> Any:
        """Return the `Reply` to one question, or a list of replies to a list of questions."""
        for caution in self.cautions:
            warn(caution)
        if isinstance(question, str):
            return self.reply_to({"--ask": question})[0]
        return self.reply_to({f"question {n}": text for n, text in enumerate(question, 1)})

    def reply_to(self, by_place: dict[str, str]) -> list[Reply]:
        """Answer each question. Its key, such as "FILE, line 3", names it in an error message."""
        typed = [clean_text(text, "the question", place) for place, text in by_place.items()]
        questions = list(map(self.spell, typed))
        for place, question in zip(by_place, questions, strict=True):
            if not self.method.fits((question,)):
                raise UserError(f"{place}: the question is too long for this run's models")
        chains = evaluate.recall_chains(self.method, questions, self.scope, self.kind, self.machine)
        chains = [chain.stopped() for chain in chains] if self.row.kind == "stopper" else chains
        facts = [chain.facts for chain in chains]
        steps = map(self._steps, questions, chains)
        unknown = map(self.method.tokenizer.unknown_words, questions)
        return list(
            map(Reply, typed, questions, facts, self._answers(questions, facts), steps, unknown)
        )

    def _answers(self, questions: list[str], chains: list[list[str]]) -> list[Any]:
        if self.run.gold[0].hypernym:
            return list(map(evaluate.lot_rule, questions, chains))
        if not self.reader:
            return [None] * len(questions)
        # A stored run's reader may say the deciding object first, as in "1880; Shackles Of Gold".
        cites = "citing" in self.run.retired
        parts = replace(self.scope.parts, limit=self.scope.limit * (2 if cites else 1))
        scope = replace(self.scope, parts=parts)
        answers = evaluate.read_answers(self.reader, questions, chains, scope, self.machine)
        return [answer.split(JOINER, 1)[-1] if cites else answer for answer in answers]

    def _steps(self, question: str, chain: Chain) -> list[Record]:
        method = self.method
        contexts: list[Context] = [(question, *chain.facts[:j]) for j in range(len(chain.facts))]
        steps: list[Record] = [{"fact": fact} for fact in chain]
        for j, (shown, *_) in enumerate(self.machine.map(method.shown, contexts)):
            if self.taught:
                steps[j]["taught"] = chain.facts[j] in self.taught
            if method.has_stopper and method.settings.has_stopper and chain.stops:
                steps[j]["stop"] = chain.stops[j]
            if isinstance(shown, Cloze):
                steps[j]["cloze"] = f"{shown.before} <mask>{shown.after}".strip()
        # Held to the list, the PLM says a true fact even about a name that it has never met. So we
        # take each step again without the list, and note where the PLM then differs.
        if self.kind == "taught":
            step_freely = partial(next_facts, method, limit=self.scope.limit)
            outputs = evaluate.in_batches(method, self.machine, step_freely, contexts)
            for step, (fact, _) in zip(steps, outputs, strict=True):
                step["forced"] = fact != step["fact"]
        return steps


_MARKS = "?？.。!！…"
_AROUND = r"""["*\p{Ps}\p{Pe}\p{Pi}\p{Pf}](?<!\w’)|(?<!\w)'|'(?!\w)"""
_LIST_MARKER = r"^(?:\(?\d{1,4}[.):]|[-*•–—]|Q\d*[.:])\s+"
_QUOTED = rf"""^(?|"([^"]+)"|'(.+)'|[“„«‘「](.+)[”“»’」])[{_MARKS}, ]*$"""


class Speller:
    """Turns "1. what is the capital of france??" into "What is the capital of France?".

    A word that the dataset has, in the letter case in which it was typed, is left as it is.
    """

    def __init__(self, questions: list[str], names: list[str], whole_words: bool) -> None:
        self._questions = set(questions)
        self._known = {word.strip() for word in regex.findall(TOKEN, " ".join(questions + names))}
        # A tokenizer that can spell any word needs help only with names.
        texts = sorted({*names, *(self._known if whole_words else ())})
        self._spellings = {text.lower(): text for text in texts}
        ends = Counter(question[-1] if question[-1] in _MARKS else "" for question in questions)
        self._mark = ends.most_common(1)[0][0]
        self._capital = sum(question[0].isupper() for question in questions) > len(questions) / 2

    def __call__(self, question: str) -> str:
        for pattern, kept in ((_LIST_MARKER, ""), (_QUOTED, r"\1"), (_LIST_MARKER, "")):
            if question not in self._questions:  # A question of the dataset is never changed.
                question = regex.sub(pattern, kept, question).strip() or question
        if question in self._questions:
            return question
        # Quotes or brackets that the dataset never has would only hide the name inside them.
        question = tidy(
            regex.sub(_AROUND, lambda m: m[0] if m[0] in self._known else " ", question)
        )
        # Each piece is a word or a sign, with the space before it. A name has at most 25.
        pieces = regex.findall(TOKEN, question.lower() if question.isupper() else question)
        spelt = ""
        while "".join(pieces).strip(_MARKS + " "):  # A mark that ends a name goes with the name.
            runs = ["".join(pieces[:n]).strip() for n in range(1, min(len(pieces), 25) + 1)]
            known = [n for n, run in enumerate(runs, 1) if run.lower() in self._spellings]
            count = max(known, default=1)
            text = runs[count - 1]
            # With a film called "The Director", "the director" still means the relation.
            if not all(piece.strip() in self._known for piece in pieces[:count]):
                text = self._spellings.get(text.lower(), text)
            spelt += f" {text}" if pieces[0].startswith(" ") else text
            del pieces[:count]
        if self._capital and spelt.partition(" ")[0].islower():
            spelt = spelt[0].upper() + spelt[1:]
        return spelt + self._mark if spelt else question
