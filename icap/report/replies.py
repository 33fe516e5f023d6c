"""Asking a saved run new questions, from `evaluate.load` or with `evaluate.py --ask`."""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import regex

from data import Cloze, Context
from icap.attention import nearest_words, word_attention
from icap.errors import UserError, printable, warn
from icap.extras.citing import CitingReader
from icap.extras.reasking import Reasking
from icap.report.results import showcase
from icap.rows import KINDS, Row
from icap.runs.folder import Run
from icap.text import clean_text
from icap.tokenizer import WORD
from prompter import STOP_ABOVE, Chain, ICap, Method

_LONGEST_NAME = 25  # words and signs
_MARKS = "?？.。!！…"
_LIST_MARKER = r"^(?:\(?\d{1,4}[.):]|[-*•–—]|Q\d*[.:])\s+"
_QUOTED = rf"""(?:"([^"]+)"|'(.+)'|[“„«‘「](.+)[”“»’」])[{_MARKS}, ]*"""


def _only_spellings(texts: Iterable[str]) -> dict[str, str]:
    """Map each text's lower case to the text, unless several texts have that lower case."""
    spellings: dict[str, set[str]] = {}
    for text in texts:
        spellings.setdefault(text.lower(), set()).add(text)
    return {lower: min(own) for lower, own in spellings.items() if len(own) == 1}


class Speller:
    """Turns "1. what is the capital of france??" into "What is the capital of France?".

    A word that the dataset has, in the letter case in which it was typed, is left as it is.
    """

    def __init__(self, questions: list[str], names: list[str], whole_words: bool) -> None:
        self._questions, self._whole_words = set(questions), whole_words
        self._names = _only_spellings(names)
        self._known = {word.strip() for word in regex.findall(WORD, " ".join(questions + names))}
        self._words = _only_spellings(self._known)
        ends = Counter(question[-1] if question[-1] in _MARKS else "" for question in questions)
        self._mark = ends.most_common(1)[0][0]
        self._capital = sum(question[0].isupper() for question in questions) > len(questions) / 2

    def __call__(self, typed: str) -> str:
        question, unlisted = typed, partial(regex.sub, _LIST_MARKER, "")
        for unwrap in (unlisted, self._unquoted, unlisted, self._mended):
            if question not in self._questions:  # A question of the dataset is never changed.
                question = unwrap(question) or question
        return question

    def _unquoted(self, question: str) -> str:
        found = regex.fullmatch(_QUOTED, question)
        return found[found.lastindex or 0].strip() if found else question

    def _mended(self, question: str) -> str:
        # Each piece is a word or a sign, with the space before it.
        spelt = ""
        pieces = regex.findall(WORD, question.lower() if question.isupper() else question)
        while "".join(pieces).strip(_MARKS + " "):  # A mark that ends a name goes with the name.
            count, text = self._name(pieces) or (1, self._word(pieces[0].strip(), not spelt))
            spelt += " " * pieces[0].startswith(" ") + text
            del pieces[:count]
        return spelt and spelt + self._mark

    def _name(self, pieces: list[str]) -> tuple[int, str] | None:
        """If the pieces start with a known name, return the longest, and how many pieces it has."""
        for count in range(min(len(pieces), _LONGEST_NAME), 0, -1):
            typed = "".join(pieces[:count]).strip()
            if name := self._names.get(typed.lower()):
                # With a film called "The Director", "the director" still means the relation.
                known = all(piece.strip() in self._known for piece in pieces[:count])
                return count, typed if known else name
        return None

    def _word(self, word: str, first: bool) -> str:
        if first and self._capital and word.islower():
            readable = word.capitalize() in self._known or not self._whole_words
            word = word.capitalize() if readable else word
        # A tokenizer that can spell any word needs no more help.
        if word in self._known or not self._whole_words:
            return word
        return word.lower() if word.lower() in self._known else self._words.get(word.lower(), word)


def describe_step(method: Method, context: tuple[str, ...]) -> dict[str, Any]:
    """Return what can be told of how the method prompts the PLM in this context."""
    step: dict[str, Any] = {}
    if isinstance(method, ICap):
        ranked = sorted(word_attention(method, context), key=lambda word: -sum(word.weights))
        step["attended"] = list(dict.fromkeys(word.text for word in ranked))[:4]
    if isinstance(cloze := method.shown([context])[0][0], Cloze):
        step["cloze"] = f"{cloze.before} <mask>{cloze.after}".strip()
    if nearest := nearest_words(method, context):
        step["nearest"] = nearest
    return step


def details(step: dict[str, Any]) -> str:
    """Put a step's description into words."""
    said = [f"stop probability {step['stop']:.2f}"] if "stop" in step else []
    if "attended" in step:
        said.append(f"most attended: {', '.join(step['attended'])}")
    if "cloze" in step:
        said.append(f"asked: {step['cloze']}")
    if "nearest" in step:
        # A word that is nearest to several prompts keeps its best cosine.
        cosines = dict(sorted(step["nearest"], key=lambda pair: pair[1]))
        best = sorted(cosines, key=lambda word: -cosines[word])[:4]
        said.append("prompts nearest to: " + ", ".join(f"{w} ({cosines[w]:.2f})" for w in best))
    return "; ".join(said)


@dataclass(frozen=True)
class Reply:
    """What a run says to a question. Printed, it shows the chain step by step."""

    question: str
    read_as: str  # the question that the models read
    facts: list[str]
    answer: str | None  # It is None if the read stage has not run.
    citation: str  # what the reader said before its answer
    steps: list[dict[str, Any]]  # each fact, with what is known about how it came
    unknown: list[str]  # the question's words that the PLM has no token for

    @property
    def doubts(self) -> list[str]:
        """Why the answer may be wrong: it rests on an unknown word, or on an untaught fact."""
        doubts = [f"The run does not know the word {word}." for word in dict.fromkeys(self.unknown)]
        for number, step in enumerate(self.steps, 1):
            if step.get("taught") is False:
                doubts.append(f"Fact {number} was never taught.")
            if step.get("stop", 0) > STOP_ABOVE:  # Any later facts are surplus.
                break
        return doubts

    def as_json(self) -> str:
        """Return one line, in the format of predictions."""
        steps = [{k: v for k, v in step.items() if k != "attended"} for step in self.steps]
        record: dict[str, Any] = {"question": self.question, "recalled": self.facts}
        record |= {} if self.answer is None else {"answer": self.answer}
        read_as = self.read_as != self.question and self.read_as
        others = {"read_as": read_as, "citation": self.citation, "doubts": self.doubts}
        return json.dumps(record | {k: v for k, v in others.items() if v} | {"steps": steps})

    def __str__(self) -> str:
        lines = [self.question] + [f"Read as: {self.read_as}"] * (self.read_as != self.question)
        if self.unknown:
            lines.append(f"Outside this run's vocabulary, read as <unk>: {', '.join(self.unknown)}")
        for number, step in enumerate(self.steps, 1):
            invented = step.get("taught") is False
            lines.append(f"  {number}. {step['fact']}" + "  (never taught)" * invented)
            lines += [f"     {more}"] if (more := details(step)) else []
        lines += [f"Citing: {self.citation}"] if self.citation else []
        if self.answer is None:
            lines.append("No answer: the read stage has not run for this row.")
        else:
            doubts = f"  (Doubtful. {' '.join(self.doubts)})" if self.doubts else ""
            lines.append(f"Answer: {self.answer}{doubts}")
        return printable("\n".join(lines))


class Reasoner:
    """The method and the reader of one row of a saved run. On LoT, `rule` replaces the reader."""

    def __init__(self, run: Run, name: str | None, reask: bool, rule: Callable[..., str]) -> None:
        row = showcase(run, name)
        if reask and row.training != row.family:
            raise UserError("--reask works between the steps of a chain; name an iterative row")
        if reask and not row.kind and Row(f"{row}-reask").reader in run.trained:
            row = Row(f"{row}-reask")
        self.row, self.machine, self.taught = row, run.machine, run.taught()
        self.rule = rule if run.gold[0].hypernym else None
        self.method, self.scope = run.load(row.training), run.scope()
        wraps = reask and row.kind != "reask"
        self.recaller = Reasking(self.method, self.scope) if wraps else self.method
        self.reader = run.load(row.reader) if row.reader in run.trained else None
        triples = filter(None, (self.scope.template.parse(f, run.relations) for f in self.taught))
        names = [name for triple in triples for name in (triple.subject, triple.object)]
        self.spell = Speller(run.questions(), names, self.method.tokenizer.has_whole_words)

    def ask(self, question: str | Iterable[str]) -> Any:
        """Return the `Reply` to one question, or a list of replies to a list of questions."""
        if isinstance(question, str):
            return self._ask({"--ask": question})[0]
        return self._ask({f"question {n}": text for n, text in enumerate(question, 1)})

    def reply_to(self, by_origin: dict[str, str], as_json: bool) -> str:
        """Return what `evaluate.py --ask` and `--ask-file` print."""
        replies = self._ask(by_origin)
        if as_json and (unknown := {word for reply in replies for word in reply.unknown}):
            warn(f"outside this run's vocabulary, read as <unk>: {', '.join(sorted(unknown))}")
        return "\n".join(map(Reply.as_json, replies)) if as_json else "\n\n".join(map(str, replies))

    def _ask(self, by_origin: dict[str, str]) -> list[Reply]:
        """Answer each question. Its key, such as "FILE, line 3", names it in an error message."""
        pairs = []
        for origin, text in by_origin.items():
            typed = clean_text(text, "the question", origin)
            pairs.append((typed, self.spell(typed)))
            if not self.method.fits(pairs[-1][1:]):
                raise UserError(f"{origin}: the question is too long for this run's models")
        return self.machine.map(self._replies, pairs, "recall")

    def _replies(self, batch: list[tuple[str, str]]) -> list[Reply]:
        questions, limit = [question for _, question in batch], self.scope.limit
        chains = KINDS[self.row.kind].recall(self.recaller, questions, self.scope)
        contexts: list[Context] = [(q, *chain) for q, chain in zip(questions, chains, strict=True)]
        readings: list[tuple[str, Any]] = [("", None)] * len(batch)
        if self.rule:
            readings = [("", self.rule(q, c.facts)) for q, c in zip(questions, chains, strict=True)]
        elif isinstance(self.reader, CitingReader):
            readings = self.reader.cite(contexts, limit)
        elif self.reader:
            readings = [("", text) for text, _ in self.reader.say(contexts, limit)]
        unknown = self.method.tokenizer.unknown_words
        return [
            Reply(typed, q, chain.facts, answer, citation, self._steps(q, chain), unknown(q))
            for (typed, q), chain, (citation, answer) in zip(batch, chains, readings, strict=True)
        ]

    def _steps(self, question: str, chain: Chain) -> list[dict[str, Any]]:
        steps: list[dict[str, Any]] = [{"fact": fact} for fact in chain]
        for j, step in enumerate(steps):
            if self.taught:
                step["taught"] = step["fact"] in self.taught
            if self.method.has_stopper and self.method.settings.stopper_weight and chain.stops:
                step["stop"] = chain.stops[j]
            # A single pass has no stops, and the question is its only context.
            step |= describe_step(self.method, (question, *chain.facts[: j if chain.stops else 0]))
        return steps
