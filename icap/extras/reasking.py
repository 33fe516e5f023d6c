"""Re-asking: after each step, the PLM fills in the fact's object again, with no prompt.

A prompted PLM may get the subject and the relation right but garble the object. It does better on
the cloze, which is the form in which it memorised the fact.
"""

from torch import nn

from data import Context
from icap.errors import UserError
from icap.extras.pointer import Pointer
from icap.rows import KINDS, Kind, Scope, stepwise
from prompter import Method


class Reasking(Method):
    """Wraps a trained method, and revises each fact that it says."""

    def __init__(self, method: Method, scope: Scope) -> None:
        nn.Module.__init__(self)
        require_triples(bool(scope.relations))
        self.method, self.plm, self.scope = method, method.plm, scope
        self.unprompted = scope.unprompted().to(method.plm.logit_bias.device).eval()

    def say(self, contexts: list[Context], limit: int) -> list[tuple[str, float]]:
        said, scope, template = self.method.say(contexts, limit), self.scope, self.scope.template
        # The PLM gives one answer to a cloze, so it could replace a true fact by its rival.
        clozes: dict[int, Context] = {
            i: (template.cloze(triple),)
            for i, (fact, _) in enumerate(said)
            if fact not in scope.rivals and (triple := template.parse(fact, scope.relations))
        }
        answers = self.unprompted.say(list(clozes.values()), limit) if clozes else []
        for i, (fact, _) in zip(clozes, answers, strict=True):
            said[i] = fact, said[i][1]
        return said

    def fits(self, context: Context) -> bool:
        return self.method.fits(context)


def require_triples(has_triples: bool) -> None:
    if not has_triples:
        raise UserError("--reask masks a fact's object, but these facts are sentences, not triples")


KINDS["reask"] = Kind(
    lambda method, questions, scope: stepwise(Reasking(method, scope), questions, scope),
    # The pointer's PLM already sees nothing but a cloze.
    lambda method, _, wanted: wanted and not issubclass(method, Pointer),
)
