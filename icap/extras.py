"""Our additions to the paper's training. All are noise, and the loss stays that of `prompter.py`.

A PLM that has met each fact as one bare cloze knows it only in that form. Under a prompt it meets
something else: odd vectors, a question and other facts. Noise in enhancement prepares it for that.
It never shows a question or a chain, only loose words, and facts and names drawn at random.
"""

import random
from dataclasses import replace
from functools import cache
from itertools import cycle, islice, pairwise

import torch
from torch import Tensor

from data import Cloze, Dataset, Pair, Triple
from data import with_items as with_items
from icap.devices import send
from icap.files import tidy
from icap.tokenizer import Tokenizer, words_in
from model import Prompts
from prompter import FineTuning, Method
from settings import Recipe

BLIND = 0.4  # This share of a triple's inputs is blind.
BARE = 0.2  # This share of any fact's inputs is its bare cloze.
RESPELT = 0.3  # This share of the names loses words, and half as many gain some.
UNSCORED = -100  # `F.cross_entropy` skips a label of this value.


class Memorising(FineTuning):
    """Fine-tuning that heeds what the noise adds to a pair. Without noise, it is the same."""

    def logits(self, pairs: list[Pair], prompts: Prompts) -> Tensor:
        if pairs[0].lead:
            leads = send(torch.tensor([pair.lead for pair in pairs]), self.plm.logit_bias.device)
            prompts = replace(prompts, decoder=self.plm.tokens(leads))
        return super().logits(pairs, prompts)

    def labels(self, pair: Pair) -> list[int]:
        return [UNSCORED] * pair.given + super().labels(pair)[pair.given :]


def filler(words: list[int], most: int) -> list[int]:
    """Draw between 0 and `most` of these tokens."""
    return random.choices(words, k=random.randint(0, most))


def with_random_prompts(method: Method, batch: list[Pair]) -> list[Pair]:
    """Fill some of the decoder's prompt positions with random tokens, as many for every pair."""
    length = random.randint(0, method.lengths[1])
    rows = torch.randint(method.plm.config.vocabulary, (len(batch), length)).tolist()
    return [pair._replace(lead=tuple(row)) for pair, row in zip(batch, rows, strict=True)]


def with_source(method: Method, pair: Pair, ids: list[int]) -> Pair:
    """Give the PLM these tokens in place of the pair's cloze, unless they are too many for it."""
    source = [method.tokenizer.bos, *ids, method.tokenizer.eos]
    if len(source) > method.plm.config.positions:
        return pair
    return pair._replace(source=source)


class Filler:
    """The noise for a PLM from scratch. It stands in for pretraining.

    Without it the PLM ignores prompts, so the prompter memorises the training facts itself. Its
    loss falls, but it recalls no held-out fact.
    """

    def __init__(self, method: Method, dataset: Dataset) -> None:
        self.method = method
        encode = method.tokenizer.encode
        asked = {token for example in dataset.splits["train"] for token in encode(example.question)}
        named = {token for name in dataset.names for token in encode(name)}
        self.question_words = [*sorted(asked - named), method.tokenizer.eos]
        self.facts = [encode(fact) for fact in dataset.clozes]
        self.all_words = sorted(asked.union(*self.facts))

    def __call__(self, batch: list[Pair]) -> list[Pair]:
        return [self.buried(pair) for pair in with_random_prompts(self.method, batch)]

    def buried(self, pair: Pair) -> Pair:
        """Bury the cloze in words like those that will follow a prompt."""
        cloze = self.method.tokenizer.join(pair.context)[1:-1]
        before = filler(self.question_words, 6)
        after = filler(self.question_words, 3)
        if random.random() < 0.5:  # Open a gap in the cloze, so that no word has a fixed position.
            cut = random.randrange(len(cloze))
            cloze[cut:cut] = filler(self.question_words, 14)
        if random.random() < 0.5:  # Add another fact, as every context but the first has one.
            tail = random.choice(self.facts) + filler(self.question_words, 2)
        elif random.random() < 0.6:
            tail = filler(self.all_words, 12)
        else:
            tail = filler(self.question_words, 10)
        return with_source(self.method, pair, before + cloze + after + tail)


class Scattering:
    """The noise for a pretrained PLM. Each time, a fact gets one of these inputs.

    bare        Its cloze.
    blind       Loose words. The decoder is given "director of Red 2 is", and the loss covers only
                the object. So the object is recalled from the decoder's own words, and no prompt
                can garble it once the subject has been said.
    scattered   The relation, and then the subject among loose words and other names. A few hundred
                questions teach a prompter to name a relation, but not to spell out a subject.

    A plain sentence has no object, so it is never blind. `Phrases` scatters it.
    """

    def __init__(self, method: Method, dataset: Dataset) -> None:
        self.method = method
        self.tokenizer = method.tokenizer
        self.template = dataset.template
        self.triples = dataset.triples
        self.triple_of = {self.template.text(triple): triple for triple in self.triples}
        self.known = {(triple.subject.lower(), triple.relation) for triple in self.triples}
        self.by_relation: dict[str, list[Triple]] = {}
        for triple in self.triples:
            self.by_relation.setdefault(triple.relation, []).append(triple)
        questions = [example.question for example in dataset.splits["train"]]
        self.words = [token for question in questions for token in self.tokenizer.encode(question)]
        sentences = [fact for fact in dataset.clozes if fact not in self.triple_of]
        self.phrases = Phrases(sentences, self.words, self.tokenizer)

    def __call__(self, batch: list[Pair]) -> list[Pair]:
        return with_random_prompts(self.method, [self.drawn(pair) for pair in batch])

    def drawn(self, pair: Pair) -> Pair:
        """Draw one of the inputs for a fact."""
        triple = self.triple_of.get(pair.target)
        if triple is None:
            if random.random() < BARE:
                return pair
            return with_source(self.method, pair, self.phrases.scattered(pair.target))

        cloze = self.template.cloze(triple)
        if pair.context != (cloze,):  # `--mask all` also masks the subject and the relation.
            return pair
        ends_in_object = not cloze.after.strip(" .")
        if ends_in_object and random.random() < BLIND:
            given = len(self.tokenizer.encode(cloze.before))
            return with_source(self.method, pair, filler(self.words, 12))._replace(given=given)
        if random.random() < BARE / (1 - BLIND):
            cloze = self.template.cloze(triple._replace(subject=self.respelt(triple)))
            return with_source(self.method, pair, self.tokenizer.join((cloze,))[1:-1])
        return with_source(self.method, pair, self.scattered(triple))

    def scattered(self, triple: Triple) -> list[int]:
        """Return a cloze that lacks its subject, then loose words, then names, then facts."""
        names, facts = self.names_and_facts(triple)
        before, after = map(tidy, self.template.cloze(triple._replace(subject="")))
        cloze = self.tokenizer.join((Cloze(before, f" {after}".rstrip()),))[1:-1]
        ids = filler(self.words, 2) + cloze + filler(self.words, 9)
        for name in names:
            ids += self.tokenizer.encode(f" {name}") + filler(self.words, 2)
        for fact in facts:
            ids += self.tokenizer.separator + self.tokenizer.encode(self.template.text(fact))
        return ids

    def names_and_facts(self, triple: Triple) -> tuple[list[str], list[Triple]]:
        """Draw names and facts. The triple's subject is the first name whose fact is missing."""

        def unrelated(name: str) -> bool:
            return (name.lower(), triple.relation) not in self.known

        # A comparison has a second subject. Its turn comes later, or its fact has been said.
        rival = random.choice(self.by_relation[triple.relation])
        asked = [triple]
        facts: list[Triple] = []
        if rival.subject != triple.subject and unrelated(rival.object):
            choices = [([triple], []), ([triple, rival], []), ([rival, triple], [rival])]
            ((asked, facts),) = random.choices(choices, [0.4, 0.25, 0.35])
        names = list(map(self.respelt, asked))
        others = random.choices(self.triples, k=len(asked))
        if random.random() < 0.5 or not all(unrelated(other.subject) for other in others):
            return names, facts
        # On a later hop, the subjects are the objects of earlier facts. Here those are made up.
        earlier = [other._replace(object=name) for other, name in zip(others, names, strict=True)]
        return list(map(self.respelt, others)), earlier + facts

    def respelt(self, triple: Triple) -> str:
        """Spell the subject as a question might: in Title Case, or with fewer or more words."""
        words = triple.subject.split()
        if len(words) > 2 and random.random() < RESPELT:
            kept = random.sample(range(len(words)), random.randint(2, len(words) - 1))
            words = [words[i] for i in sorted(kept)]
        if random.random() < RESPELT / 2:  # Insert the end of a name, such as "(film)".
            place = random.randint(1, len(words))
            other = random.choice(self.triples).subject.split()
            words[place:place] = other[random.randrange(len(other)) :][-2:]
        name = " ".join(words)
        if (name.lower(), triple.relation) in self.known:  # It must not become another subject.
            name = triple.subject
        return name.title() if random.random() < 0.5 else name


# Scattering for a plain sentence: a few of its words call up the whole of it.
#
#     sentence   Shirley Temple served as Chief of Protocol of the United States
#     input      Protocol who Kiss Tell film Shirley Temple </s></s> Kiss and Tell is a comedy
#
# A sentence names no subject and no relation, so we take its first words, the *opening*, for its
# subject. The other sentences in an input are drawn at random, so no input is a chain.

# A PLM that can nearly always copy the opening never learns to find it from the other words.
KEEPS_OPENING = 0.35
OTHER_SENTENCES = [0.45, 0.40, 0.15]  # These are the chances of no, one and two other sentences.
MENTIONED = 0.7  # This often, the opening stands only inside one of the other sentences.
COMMON = 0.05  # A word is common if more than this share of the sentences have it.
TERSE = 0.75  # This often, a sentence's phrases lose their common words.
LEFT_OUT = 0.15  # This share of any words goes too, as a question may leave out a middle name.
Words = list[str]  # Each word has any space before it, so a run of words is joined with "".


def words_of(sentence: str) -> Words:
    starts = [0, *(word.end() for word in words_in(sentence))]
    first, *others = (sentence[start:stop] for start, stop in pairwise(starts))
    return [f" {first}", *others]


def cut_up(sentence: str) -> tuple[Words, list[Words]]:
    """Return an opening of two to four words, and the rest in shuffled phrases of one to three."""
    words = words_of(sentence)
    start = random.randint(2, 4)
    opening = words[:start]
    phrases = []
    while start < len(words):
        stop = start + random.randint(1, 3)
        phrases.append(words[start:stop])
        start = stop
    random.shuffle(phrases)
    return opening, phrases


def mentioning(sentence: str, opening: Words) -> str:
    """Write some of an opening into a sentence, as a fact mentions the subject of the next one."""
    second = min(1, len(opening) - 1)  # A mention has this word, as the first may be just "The".
    mention = opening[random.randint(0, second) : random.randint(second + 1, len(opening))]
    words = words_of(sentence)
    place = random.randint(min(2, len(words)), len(words))
    words[place : place + random.randint(0, 2)] = mention
    return "".join(words).strip()


class Phrases:
    """Draws the inputs for a dataset's sentences. `loose` holds the tokens of its questions."""

    def __init__(self, sentences: list[str], loose: list[int], tokenizer: Tokenizer) -> None:
        self.sentences = sentences
        self.loose = loose
        self.tokenizer = tokenizer
        self.sentences_with: dict[str, set[int]] = {}
        for number, sentence in enumerate(sentences):
            for word in set(words_of(sentence)):
                self.sentences_with.setdefault(word, set()).add(number)

    def scattered(self, sentence: str) -> list[int]:
        """Return shuffled phrases of this sentence and of others, and then the others in full."""
        opening, shown = self.cues(sentence)
        (count,) = random.choices(range(len(OTHER_SENTENCES)), OTHER_SENTENCES)
        others = [other for other in random.choices(self.sentences, k=count) if other != sentence]
        whole = others.copy()
        if others and random.random() < MENTIONED:
            which = random.randrange(len(others))
            whole[which] = mentioning(others[which], opening)
        elif random.random() < KEEPS_OPENING or not self.identify(shown):
            shown.append(opening)
        spare = [word for phrase in shown for word in phrase if random.random() < LEFT_OUT]
        shown = self.without(spare, shown)

        # A sentence that stands in full has been said, so the PLM learns to pass over its phrases.
        for other in others:
            its_opening, its_phrases = self.cues(other)
            shown += [its_opening, *its_phrases[:2]]

        random.shuffle(shown)
        ids = []
        for phrase in filter(None, shown):
            ids += random.choices(self.loose, k=random.randint(0, 2))
            ids += self.tokenizer.encode("".join(phrase))
        for text in whole:
            ids += self.tokenizer.separator + self.tokenizer.encode(text)
        return ids

    def cues(self, sentence: str) -> tuple[Words, list[Words]]:
        """Return the opening and some phrases: at least enough to tell the sentence from others."""
        opening, phrases = cut_up(sentence)
        share = random.uniform(0.1, 0.8)
        count = sum(random.random() < share for _ in phrases)
        while count < len(phrases) and not self.identify([opening, *phrases[:count]]):
            count += 1
        phrases = phrases[:count]
        if random.random() < TERSE:
            opening, *phrases = self.terse([opening, *phrases], subject=opening[:2])
        return opening, phrases

    def terse(self, cues: list[Words], subject: Words) -> list[Words]:
        """Leave out the common words, the commonest first.

        A question puts things in its own words. If "is not" were always there to be copied, the PLM
        would not need to learn which facts have it, and could just agree with what it is asked.
        """
        counts = {word: len(self.sentences_with[word]) for cue in cues for word in cue}
        common = [word for word in counts if counts[word] > COMMON * len(self.sentences)]
        common.sort(key=counts.__getitem__, reverse=True)
        return self.without([word for word in common if word not in subject], cues)

    def without(self, spare: Words, cues: list[Words]) -> list[Words]:
        """Leave out each of these words in turn, if the sentence can be found without it."""
        for gone in spare:
            shorter = [[word for word in cue if word != gone] for cue in cues]
            if self.identify(shorter):
                cues = shorter
        return cues

    def identify(self, phrases: list[Words]) -> bool:
        """Tell whether only one sentence has all the words of these phrases."""
        sets = [self.sentences_with[word] for phrase in phrases for word in phrase]
        rarest = min(sets, key=len, default=())
        holders = (number for number in rarest if all(number in others for others in sets))
        return len(list(islice(holders, 2))) == 1


# Noise in the training of methods and readers. It keeps them from learning a shortcut.


def hide_context(tokenizer: Tokenizer, batch: list[Pair]) -> list[Pair]:
    """Show the PLM only the prompts in half of the pairs. The prompter still sees the context.

    A PLM that always sees the context finds each subject there by itself. Some prompters from
    scratch then never learn to pass a name on. They fail on third hops, or learn facts by heart.
    """
    empty = tokenizer.join(())
    return [pair._replace(source=empty) if random.random() < 0.5 else pair for pair in batch]


def swap_names(
    method: Method, pairs: list[Pair], recipe: Recipe, dataset: Dataset
) -> tuple[list[Pair], Recipe]:
    """Replace the names that could be learnt by heart. The epochs become one, of new pairs.

    A reader from scratch learns its answers by heart, and cannot say a name that was never an
    answer. So the objects of its chains are replaced, and all that is left to learn is copying.

    A prompter learns the second fact by heart from the question's subject, and never looks at the
    name that it has just recalled. So in its later steps the question's subject is replaced.
    """
    names = dataset.names
    if not (names and any(pair.context[1:] for pair in pairs)):  # No context has a triple.
        return pairs, recipe
    relations = dataset.relations
    rng = random.Random(method.settings.training_seed)
    triple_of = cache(lambda fact: dataset.template.parse(fact, relations))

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
                facts[i] = dataset.template.text(Triple(subject, triple.relation, object_))
        other = Pair((question, *facts), new.get(pair.target, pair.target), pair.last)
        return other if method.fits(other.context) else pair

    batch = min(recipe.batch, len(pairs))
    count = max(recipe.steps(len(pairs), method.settings.max_steps) * batch, len(pairs))
    one_epoch = replace(recipe, epochs=1, batch=batch, min_steps=0)
    return list(map(swapped, islice(cycle(pairs), count))), one_epoch
