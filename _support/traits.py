"""What the rest of the program may ask about a prompting method."""

from typing import TypeVar

from torch import nn

from data import Context

_Self = TypeVar("_Self", bound="Traits")


class Traits(nn.Module):
    """The base of `prompter.Method`. A method's class overrides the traits in which it differs."""

    has_single_pass = True  # It can also be trained to say the whole chain at once.
    has_prompter = False  # It calls `parts.load_prompter`.
    has_stopper = False  # It gives the probability that a step is the last.
    has_prompt_vectors = True  # So the prompt lengths, and a prompter's projection, apply to it.
    can_reask = True  # Re-asking could change the facts that it recalls.
    needs_triples = False  # It cannot learn from facts that are plain sentences.
    takes_extra_questions = False  # Its training never runs the PLM, so any question will do.
    writes_clozes = False  # This is short for the opposite of the four traits above.

    def __init_subclass__(cls) -> None:
        if (writes := vars(cls).get("writes_clozes")) is not None:
            implied = dict.fromkeys(["has_prompt_vectors", "can_reask"], not writes)
            implied |= dict.fromkeys(["needs_triples", "takes_extra_questions"], writes)
            for trait in implied.keys() - vars(cls).keys():
                setattr(cls, trait, implied[trait])

    def written_prompt(self, context: Context) -> str:
        """If the method prompts the PLM in words, return them for `--ask` and the report."""
        return ""

    def train(self: _Self, mode: bool = True) -> _Self:
        """Switch dropout on or off as usual, but leave it off in the parts that are frozen."""
        for part in self.children():
            part.train(mode and any(p.requires_grad for p in part.parameters()))
        self.training = mode
        return self
