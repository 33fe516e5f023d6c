"""Asking a saved run new questions, from `evaluate.load` or with `evaluate.py --ask`."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from data import Context
from icap.errors import UserError, warn
from icap.extras.citing import cite
from icap.extras.reasking import Reasking
from icap.report.replies import Reply
from icap.report.results import Judge, showcase
from icap.report.speller import Speller
from icap.report.steps import Step, describe_step
from icap.rows import Row
from icap.runs.folder import Run
from icap.text import clean_text, visible
from prompter import Chain


class Reasoner:
    """The method and the reader of one row of a saved run. It recalls and reads as the run did."""

    def __init__(self, run: Run, judge: Judge, name: str | None, reask: bool = False) -> None:
        row = showcase(run, name)
        if reask and row.training != row.family:
            raise UserError("--reask works between the steps of a chain; name an iterative row")
        if reask and not row.kind and Row(f"{row}-reask").reader in run.trained:
            row = Row(f"{row}-reask")
        self.row = row
        self.judge = judge
        self.machine = run.machine
        self.scope = run.scope()
        self.taught = run.taught()
        self.by_rule = bool(run.gold[0].hypernym)
        self.method = run.load(row.training)
        self.recaller = self.method
        if reask and row.kind != "reask":
            self.recaller = Reasking(self.method, self.scope)
        self.reader = run.load(row.reader) if row.reader in run.trained else None
        triples = filter(None, (self.scope.template.parse(f, run.relations) for f in self.taught))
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

        kind = self.row.kind
        chains = self.judge.recall_chains(self.recaller, questions, self.scope, kind, self.machine)
        answers = self._answers(questions, chains)
        citations = self._citations(questions, chains)
        pairs = list(zip(questions, chains, strict=True))
        steps = self.machine.map(lambda batch: [self._steps(*pair) for pair in batch], pairs)
        facts = [chain.facts for chain in chains]
        unknown = map(self.method.tokenizer.unknown_words, questions)
        return list(map(Reply, typed, questions, facts, answers, citations, steps, unknown))

    def _answers(self, questions: list[str], chains: list[Chain]) -> Sequence[str | None]:
        if self.by_rule:
            return list(map(self.judge.lot_rule, questions, (chain.facts for chain in chains)))
        if not self.reader:
            return [None] * len(questions)
        return self.judge.read_answers(self.reader, questions, chains, self.scope, self.machine)

    def _citations(self, questions: list[str], chains: list[Chain]) -> list[str]:
        if not (self.reader and self.reader.settings.cite):
            return [""] * len(questions)
        contexts: list[Context] = [(q, *chain) for q, chain in zip(questions, chains, strict=True)]
        readings = self.machine.map(partial(cite, self.reader, limit=self.scope.limit), contexts)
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
