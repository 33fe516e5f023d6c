"""Training noise, which is ours. It teaches the PLM to answer under a prompt, and models to copy.

A PLM that has met each fact as one bare cloze knows it only in that form. Under a prompt it meets
something else: odd vectors, a question and other facts. The noise prepares it for that. It never
shows a question or a chain, only loose words, and facts and names that are drawn at random.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import cycle, islice

import torch
from torch import Tensor

from data import Cloze, Context, Dataset, Pair, Triple, parse_triple
from fast_ops import send
from model import Prompts
from prompter import FineTuning, Method, Parts
from settings import Recipe, Settings


def filler(words: list[int], most: int) -> list[int]:
    """Draw between 0 and `most` of these tokens."""
    return random.choices(words, k=random.randint(0, most))


class NoisyTuning(FineTuning):
    """Fine-tuning in which a subclass disturbs each input."""

    def disturb(self, context: Context) -> list[int]:
        raise NotImplementedError

    def source(self, context: Context) -> list[int]:
        ids = self.disturb(context)
        return ids if len(ids) <= self.plm.config.positions else self.tokenizer.join(context)

    def prompt(self, contexts: list[Context]) -> tuple[Prompts, Tensor | None]:
        """Fill some of the decoder's prompt positions with random tokens."""
        shape = (len(contexts), random.randint(0, self.lengths[1]))
        if not shape[1]:  # MPS is reported to crash on empty tensors.
            return Prompts(), None
        tokens = send(torch.randint(self.plm.config.vocabulary, shape), self.plm.logit_bias.device)
        return Prompts(decoder=self.plm.tokens(tokens)), None


class FillerTuning(NoisyTuning):
    """Enhancement for a PLM from scratch. The noise stands in for pretraining.

    Without it the PLM ignores prompts, so the prompter memorises the training facts itself. Its
    loss falls, but it recalls no held-out fact.
    """

    def __init__(self, parts: Parts, dataset: Dataset) -> None:
        super().__init__(parts)
        encode, train = self.tokenizer.encode, dataset.splits["train"]
        asked = {token for example in train for token in encode(example.question)}
        named = {token for name in dataset.names for token in encode(name)}
        self.question_words = [*sorted(asked - named), self.tokenizer.eos]
        self.facts = [encode(fact) for fact in dataset.clozes]
        self.all_words = sorted(asked.union(*self.facts))

    def disturb(self, context: Context) -> list[int]:
        """Bury the cloze in words like those that will follow a prompt."""
        bos, *cloze, eos = self.tokenizer.join(context)
        before, after = filler(self.question_words, 6), filler(self.question_words, 3)
        if random.random() < 0.5:  # Open a gap in the cloze, so that no word has a fixed position.
            cut = random.randrange(len(cloze))
            cloze[cut:cut] = filler(self.question_words, 14)
        if random.random() < 0.5:  # Add another fact, as every context but the first has one.
            tail = random.choice(self.facts) + filler(self.question_words, 2)
        elif random.random() < 0.6:
            tail = filler(self.all_words, 12)
        else:
            tail = filler(self.question_words, 10)
        return [bos, *before, *cloze, *after, *tail, eos]


class ScatterTuning(NoisyTuning):
    """A further round for a pretrained PLM, which helps when training questions are few.

    A few hundred questions teach a prompter to name a relation, but not to spell out a subject. So
    the PLM learns to find the subject later in its input, among other names. It also learns to pass
    over a name whose fact has already been said.
    """

    def __init__(self, parts: Parts, dataset: Dataset) -> None:
        super().__init__(parts)
        triples = sorted({triple for example in dataset.examples for triple in example.triples})
        self.triples = {triple.clozes[-1]: triple for triple in triples}
        self.names = [name for triple in triples for name in (triple.subject, triple.object)]
        self.known = {(triple.subject, triple.relation) for triple in triples}
        self.relations = dataset.relations
        self.by_relation = {r: [t for t in triples if t.relation == r] for r in self.relations}
        questions = [example.question for example in dataset.splits["train"]]
        self.words = [token for question in questions for token in self.tokenizer.encode(question)]

    def mention(self, name: str) -> list[int]:
        """Encode a name as a question might have it, which is sometimes in Title Case."""
        return self.tokenizer.encode(" " + (name.title() if random.random() < 0.5 else name))

    def scatter(self, triple: Triple) -> tuple[list[str], list[str]]:
        """Draw names and sentences, among which only the triple's subject fits its relation."""

        def unrelated(name: str) -> bool:
            return (name, triple.relation) not in self.known

        other, rival = random.choice(self.names), random.choice(self.by_relation[triple.relation])
        names = [other] if unrelated(other) and random.random() < 0.5 else []
        sentences = []
        if rival.subject != triple.subject and unrelated(rival.object) and random.random() < 0.5:
            names.append(rival.subject)
            sentences.append(rival.text)
        if unrelated(other) and random.random() < 0.3:  # The subject opens a made-up sentence.
            made_up = Triple(other, random.choice(self.relations), triple.subject)
            return names, [made_up.text, *sentences]
        return [*names, triple.subject], sentences

    def disturb(self, context: Context) -> list[int]:
        bos, *cloze, eos = self.tokenizer.join(context)
        if random.random() < 0.15:  # The PLM must not forget the bare cloze.
            return [bos, *cloze, eos]
        pieces = [filler(self.words, 5) for _ in range(3)]
        sentences: list[str] = []
        if isinstance(context[0], Cloze) and (triple := self.triples.get(context[0])):
            cloze = self.tokenizer.join((Cloze("", f" is {triple.relation} of"),))[1:-1]
            names, sentences = self.scatter(triple)
            pieces += map(self.mention, names)
        random.shuffle(pieces)
        pieces += [self.tokenizer.separator + self.tokenizer.encode(text) for text in sentences]
        rest = [token for piece in pieces for token in piece]
        return [bos, *filler(self.words, 2), *cloze, *rest, eos]


class RespellTuning(FineTuning):
    """A further round that teaches the PLM to take "Crimen A Las Tres" for "Crimen a las tres"."""

    def __init__(self, parts: Parts, dataset: Dataset) -> None:
        super().__init__(parts)
        triples = sorted({triple for example in dataset.examples for triple in example.triples})
        self._triples: dict[object, Triple] = {triple.clozes[-1]: triple for triple in triples}
        self._subjects = [triple.subject for triple in triples]
        self._taken = {(triple.subject.lower(), triple.relation) for triple in triples}

    def _respell(self, name: str) -> str:
        """Spell a name as another text might: drop words, add others, or use Title Case."""
        words = name.split()
        if len(words) > 2 and random.random() < 0.6:
            kept = random.sample(range(len(words)), random.randint(2, len(words) - 1))
            words = [words[i] for i in sorted(kept)]
        if random.random() < 0.4:  # Insert the end of another name, such as "(film)".
            place, other = random.randint(1, len(words)), random.choice(self._subjects).split()
            words[place:place] = other[random.randrange(len(other)) :][-2:]
        return " ".join(words).title() if random.random() < 0.7 else " ".join(words)

    def source(self, context: Context) -> list[int]:
        triple = self._triples.get(context[0])
        if triple and random.random() < 0.85:  # The PLM must not forget the true spelling.
            name = self._respell(triple.subject)
            own = name.lower() == triple.subject.lower()
            other = (triple._replace(subject=name).clozes[-1],)
            if (own or (name.lower(), triple.relation) not in self._taken) and self.fits(other):
                context = context if self.tokenizer.unknown_words(name) else other
        return super().source(context)


def rounds(settings: Settings) -> dict[str, Callable[[Parts, Dataset], FineTuning]]:
    """For each round of enhancement, return the function that builds its method."""
    first = FillerTuning if settings.filler else lambda parts, dataset: FineTuning(parts)
    methods = {"enhance": first, "respell": RespellTuning, "scatter": ScatterTuning}
    return {name: methods[name] for name in settings.rounds}


@contextmanager
def hiding_the_context(method: Method) -> Iterator[None]:
    """While a prompter trains, show the PLM only the prompts half of the time, if that is on.

    A PLM that always sees the context finds each subject there by itself. Some prompters from
    scratch then never learn to pass a name on. They fail on third hops, or learn facts by heart.
    """
    source = method.source

    def sometimes_empty(context: Context) -> list[int]:
        hides = method.training and random.random() < 0.5
        return method.tokenizer.join(()) if hides else source(context)

    if method.settings.hide_context and method.has_prompter:
        vars(method)["source"] = sometimes_empty
    try:
        yield
    finally:
        vars(method).pop("source", None)


def with_names_swapped(
    pairs: list[Pair], dataset: Dataset, recipe: Recipe, method: Method
) -> tuple[list[Pair], Recipe]:
    """Replace the names that a model could learn by heart, if `swap_names` is on.

    A reader from scratch learns its answers by heart, and cannot say a name that was never an
    answer. So the objects of its chains are replaced, and all that is left to learn is copying.

    A prompter learns the second fact by heart from the question's subject, and never looks at the
    name that it has just recalled. So in its later steps the question's subject is replaced.

    Each use of a pair needs new names, so the whole training is returned as one long epoch.
    """
    settings, names, relations = method.settings, dataset.names, dataset.relations
    rng = random.Random(settings.training_seed)
    triple_of = cache(lambda fact: parse_triple(fact, relations))

    def swappable(question: str, chain: list[Triple], target: str) -> list[str]:
        if triple_of(target):  # This pair is a step of recall.
            return [t.subject for t in chain if t.subject in question and t.subject not in target]
        objects = [t.object for t in chain if t.object not in question]
        # If the answer is not one of the objects, it may depend on them, as in a comparison.
        return objects if target in objects else []

    def swapped(pair: Pair) -> Pair:
        question, *facts = map(str, pair.context)
        chain = [triple for triple in map(triple_of, facts) if triple]
        new = {name: rng.choice(names) for name in swappable(question, chain, pair.target)}
        for name in [name for name in new if name in question]:
            question = new[name].join(question.rsplit(name, 1))
        for i, triple in enumerate(map(triple_of, facts)):
            if triple:
                subject, object_ = (new.get(name, name) for name in (triple.subject, triple.object))
                facts[i] = Triple(subject, triple.relation, object_).text
        other = Pair((question, *facts), new.get(pair.target, pair.target), pair.last)
        return other if method.fits(other.context) else pair

    if not (settings.swap_names and names and any(pair.context[1:] for pair in pairs)):
        return pairs, recipe
    steps, batch = recipe.steps(len(pairs), settings.max_steps), min(recipe.batch, len(pairs))
    epoch = [swapped(pair) for pair in islice(cycle(pairs), max(steps * batch, len(pairs)))]
    return epoch, replace(recipe, epochs=1, batch=batch, min_steps=0)
