"""A saved run's reply to a question, as text and as JSON."""

import json
from dataclasses import dataclass
from typing import Any

from icap.errors import printable
from icap.report.steps import Step, details
from prompter import Chain

_ONLY_AS_TEXT = ("attended", "resembled")


def _doubt(step: Step) -> str:
    """Say what is doubtful about a step's fact. The result is empty if nothing is."""
    if step.get("taught") is False:
        return "never taught"
    return "not the PLM's own choice" if step.get("forced") else ""


@dataclass(frozen=True)
class Reply:
    """What a run says to a question. Printed, it shows the chain step by step."""

    question: str
    read_as: str  # the question that the models read
    facts: list[str]
    answer: str | None  # It is None if the read stage has not run.
    citation: str  # what the reader said before its answer
    steps: list[Step]  # each fact, with what is known about how it came
    unknown: list[str]  # the question's words that the PLM has no token for

    @property
    def doubts(self) -> list[str]:
        """Why the answer may be wrong: it rests on an unknown word, or on a doubtful fact."""
        doubts = [f"The run does not know the word {word}." for word in dict.fromkeys(self.unknown)]
        if not self.steps:
            doubts.append("No fact was recalled.")
        stops = [step.get("stop", 0.0) for step in self.steps]
        needed = len(Chain(self.facts, stops).stopped().facts)  # Any later facts are surplus.
        for number, step in enumerate(self.steps[:needed], 1):
            if _doubt(step):
                doubts.append(f"Fact {number} was {_doubt(step)}.")
        return doubts

    def as_json(self) -> str:
        """Return one line, in the format of predictions."""
        record: dict[str, Any] = {"question": self.question, "recalled": self.facts}
        if self.answer is not None:
            record["answer"] = self.answer
        if self.read_as != self.question:
            record["read_as"] = self.read_as
        if self.citation:
            record["citation"] = self.citation
        if self.doubts:
            record["doubts"] = self.doubts
        record["steps"] = [{k: s[k] for k in s if k not in _ONLY_AS_TEXT} for s in self.steps]
        return json.dumps(record)

    def __str__(self) -> str:
        lines = [self.question]
        if self.read_as != self.question:
            lines.append(f"Read as: {self.read_as}")
        if self.unknown:
            lines.append(f"Outside this run's vocabulary, read as <unk>: {', '.join(self.unknown)}")
        for number, step in enumerate(self.steps, 1):
            mark = f"  ({_doubt(step)})" if _doubt(step) else ""
            lines.append(f"  {number}. {step['fact']}{mark}")
            if details(step):
                lines.append(f"     {details(step)}")
        if self.citation:
            lines.append(f"Citing: {self.citation}")
        if self.answer is None:
            lines.append("No answer: the read stage has not run for this row.")
        else:
            doubts = f"  (Doubtful. {' '.join(self.doubts)})" if self.doubts else ""
            lines.append(f"Answer: {self.answer}{doubts}")
        return printable("\n".join(lines))
