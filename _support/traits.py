"""What the rest of the program may ask about a prompting method."""

from typing import Any, ClassVar, TypeVar

from torch import nn

from data import Cloze, Context
from settings import Settings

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
    writes_clozes = False  # A class that sets this to True flips all four of the traits above.
    # The method's own hyperparameters, with their defaults. {"depth": 2} adds the flag --depth.
    options: ClassVar[dict[str, Any]] = {}
    settings: Settings

    def __init_subclass__(cls) -> None:
        if (writes := vars(cls).get("writes_clozes")) is not None:
            implied = dict.fromkeys(["has_prompt_vectors", "can_reask"], not writes)
            implied |= dict.fromkeys(["needs_triples", "takes_extra_questions"], writes)
            for trait in implied.keys() - vars(cls).keys():
                setattr(cls, trait, implied[trait])

    def option(self, name: str) -> Any:
        """Return the value of one of `options`: the flag's if it was given, or else the default."""
        return self.settings.options.get(name, self.options[name])

    def written_cloze(self, context: Context) -> Cloze | None:
        """If the method shows the PLM a cloze in place of the context, return that cloze."""
        return None

    def train(self: _Self, mode: bool = True) -> _Self:
        """Switch dropout on or off as usual, but leave it off in the parts that are frozen."""
        for part in self.children():
            part.train(mode and any(p.requires_grad for p in part.parameters()))
        self.training = mode
        return self
