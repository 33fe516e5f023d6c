"""Re-asking: after each step, the PLM fills in the fact's object again, with no prompt.

A prompted PLM may get the subject and the relation right but garble the object. It does better on
the cloze, which is the form in which it memorised the fact.
"""

from data import Context
from icap.errors import UserError
from icap.extras.pointer import Pointer
from icap.parts import Parts
from icap.rows import Kind, Scope
from prompter import Chain, Method, recall


class Reasking(Method):
    """Wraps a trained method, and revises each fact that it says."""

    def __init__(self, method: Method, scope: Scope) -> None:
        require_triples(bool(scope.relations))
        # As a method of its own, this is the enhanced PLM with no prompt.
        unprompted = scope.unprompted().to(method.plm.logit_bias.device).eval()
        super().__init__(Parts(unprompted.plm, method.tokenizer, method.settings, (0, 0)))
        self.method = method
        self.scope = scope

    def say(self, contexts: list[Context], limit: int) -> list[tuple[str, float]]:
        outputs = self.method.say(contexts, limit)
        clozes: dict[int, Context] = {}
        for i, (fact, _) in enumerate(outputs):
            triple = self.scope.template.parse(fact, self.scope.relations)
            # The PLM gives one answer to a cloze, so it could replace a true fact by its rival.
            if triple and fact not in self.scope.rivals:
                clozes[i] = (self.scope.template.cloze(triple),)
        revised = super().say(list(clozes.values()), limit) if clozes else []
        for i, (fact, _) in zip(clozes, revised, strict=True):
            _, stop = outputs[i]
            outputs[i] = (fact, stop)
        return outputs

    def fits(self, context: Context) -> bool:
        return self.method.fits(context)


def require_triples(has_triples: bool) -> None:
    if not has_triples:
        raise UserError("--reask masks a fact's object, but these facts are sentences, not triples")


def _recall(method: Method, questions: list[str], scope: Scope) -> list[Chain]:
    return recall(Reasking(method, scope), questions, scope.steps, scope.limit)


# The pointer gets no such row, because its PLM already sees nothing but a cloze.
REASK = Kind(_recall, lambda method, settings, reask: reask and not issubclass(method, Pointer))
