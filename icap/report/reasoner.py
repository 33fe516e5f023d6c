"""Asking a saved run new questions, from `evaluate.load` or with `evaluate.py --ask`."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import evaluate
from data import Context, Template
from icap.errors import UserError, warn
from icap.extras.citing import cite
from icap.report.replies import Reply
from icap.report.results import showcase
from icap.report.speller import Speller
from icap.report.steps import Step, describe_step
from icap.rows import Row
from icap.runs.folder import Run
from icap.text import clean_text, visible
from prompter import Chain, next_facts


class Reasoner:
    """The method and the reader of one row of a saved run. It recalls and reads as the run did."""

    def __init__(self, run: Run, name: str | None, only_taught: bool = False) -> None:
        row = showcase(run, name, run.usable_rows())
        if only_taught and row.kind not in ("", "stopper", "taught"):
            raise UserError("--only-taught holds each step to a taught fact; name an iterative row")
        if only_taught and Row(f"{row}-taught").reader in run.trained:
            row = Row(f"{row}-taught")
        self.only_taught = only_taught or row.kind == "taught"
        self.row = row
        self.machine = run.machine
        self.taught = run.taught()
        self.by_rule = bool(run.gold[0].hypernym)
        self.method = run.load(row.training)
        self.scope = run.scope(self.method)
        self.reader = run.load(row.reader) if row.reader in run.trained else None
        template = Template(run.settings.template)
        triples = filter(None, (template.parse(fact, run.relations) for fact in self.taught))
        names = [name for triple in triples for name in (triple.subject, triple.object)]
        questions = run.questions()
        self.spell = Speller(questions, names, self.method.tokenizer.has_whole_words)
        self._known_questions = set(questions)

    def ask(self, question: str | Iterable[str]) -> Any:
        """Return the `Reply` to one question, or a list of replies to a list of questions."""
        if isinstance(question, str):
            return self._ask({"--ask": question})[0]
        return self._ask({f"question {n}": text for n, text in enumerate(question, 1)})

    def reply_to(self, by_origin: dict[str, str], as_json: bool) -> str:
        """Return what `evaluate.py --ask` and `--ask-file` print."""
        replies = self._ask(by_origin)
        if not as_json:
            return "\n\n".join(map(str, replies))
        unknown = sorted({word for reply in replies for word in reply.unknown})
        if unknown:
            warn(f"outside this run's vocabulary, read as <unk>: {', '.join(unknown)}")
        return "\n".join(map(Reply.as_json, replies))

    def _ask(self, by_origin: dict[str, str]) -> list[Reply]:
        """Answer each question. Its key, such as "FILE, line 3", names it in an error message."""
        typed = []
        questions = []
        for origin, text in by_origin.items():
            if isinstance(text, str) and text not in self._known_questions:
                text = visible(text)
            typed.append(clean_text(text, "the question", origin))
            questions.append(self.spell(typed[-1]))
            if not self.method.fits((questions[-1],)):
                raise UserError(f"{origin}: the question is too long for this run's models")

        chains = self._chains(questions)
        answers = self._answers(questions, chains)
        citations = self._citations(questions, chains)
        pairs = list(zip(questions, chains, strict=True))
        steps = self.machine.map(lambda batch: [self._steps(*pair) for pair in batch], pairs)
        if self.only_taught:
            self._mark_forced(questions, steps)
        facts = [chain.facts for chain in chains]
        unknown = map(self.method.tokenizer.unknown_words, questions)
        return list(map(Reply, typed, questions, facts, answers, citations, steps, unknown))

    def _chains(self, questions: list[str]) -> list[Chain]:
        kind = "taught" if self.only_taught else self.row.kind
        chains = evaluate.recall_chains(self.method, questions, self.scope, kind, self.machine)
        return [chain.stopped() for chain in chains] if self.row.kind == "stopper" else chains

    def _mark_forced(self, questions: list[str], chains: list[list[Step]]) -> None:
        """Take each step again without the list of facts, and note where the PLM then differs.

        Held to the list, the PLM says a true fact even about a name that it has never met.
        """
        contexts: list[Context] = []
        for question, steps in zip(questions, chains, strict=True):
            facts = [step["fact"] for step in steps]
            contexts += [(question, *facts[:j]) for j in range(len(facts))]
        step_freely = partial(next_facts, self.method, limit=self.scope.limit)
        outputs = evaluate.in_batches(self.method, self.machine, step_freely, contexts)
        all_steps = [step for steps in chains for step in steps]
        for step, (fact, _) in zip(all_steps, outputs, strict=True):
            step["forced"] = fact != step["fact"]

    def _answers(self, questions: list[str], chains: list[Chain]) -> Sequence[str | None]:
        if self.by_rule:
            return list(map(evaluate.lot_rule, questions, (chain.facts for chain in chains)))
        if not self.reader:
            return [None] * len(questions)
        return evaluate.read_answers(self.reader, questions, chains, self.scope, self.machine)

    def _citations(self, questions: list[str], chains: list[Chain]) -> list[str]:
        if not (self.reader and self.reader.settings.cite):
            return [""] * len(questions)
        contexts: list[Context] = [(q, *chain) for q, chain in zip(questions, chains, strict=True)]
        read = partial(cite, self.reader, limit=self.scope.limit)
        readings = evaluate.in_batches(self.reader, self.machine, read, contexts)
        return [citation for citation, _ in readings]

    def _steps(self, question: str, chain: Chain) -> list[Step]:
        steps = []
        for j, fact in enumerate(chain):
            step: Step = {"fact": fact}
            if self.taught:
                step["taught"] = fact in self.taught
            if self.method.has_stopper and self.method.settings.has_stopper and chain.stops:
                step["stop"] = chain.stops[j]
            # A single pass has no stops, and the question is its only context.
            earlier = chain.facts[:j] if chain.stops else []
            steps.append(step | describe_step(self.method, (question, *earlier)))
        return steps
