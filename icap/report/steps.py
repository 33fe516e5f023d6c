"""What can be told of one step of recall: the stopper, the attention and the prompts."""

import math
from typing import Any

from data import Cloze
from icap.attention import nearest_words, word_attention
from prompter import ICap, Method

Step = dict[str, Any]  # docs/formats.md lists the keys.
_CHANCE = 0.001


def describe_step(method: Method, context: tuple[str, ...]) -> Step:
    """Describe how the method prompts the PLM in this context."""
    step: Step = {}
    if isinstance(method, ICap):
        ranked = sorted(word_attention(method, context), key=lambda word: -sum(word.weights))
        step["attended"] = list(dict.fromkeys(word.text for word in ranked))[:4]
    (shown,) = method.shown([context])
    if isinstance(shown[0], Cloze):
        step["cloze"] = f"{shown[0].before} <mask>{shown[0].after}".strip()
    nearest = nearest_words(method, context)
    if nearest:
        step["nearest"] = nearest
        step["resembled"] = _beyond_chance(nearest, method)
    return step


def _beyond_chance(nearest: list[tuple[str, float]], method: Method) -> list[tuple[str, float]]:
    """Keep the best few of the words that a random vector would hardly ever come so near to.

    Every vector has a nearest word. But a random one exceeds a cosine of c with one of V words
    in D dimensions with a probability below V exp(-D c^2 / 2).
    """
    least = math.sqrt(2 * math.log(method.tokenizer.size / _CHANCE) / method.plm.config.width)
    # A word that is nearest to several prompts keeps its best cosine.
    cosines = dict(sorted(nearest, key=lambda pair: pair[1]))
    best = sorted(cosines.items(), key=lambda pair: -pair[1])[:4]
    return [(word, cosine) for word, cosine in best if cosine > least]


def details(step: Step) -> str:
    """Put a step's description into words."""
    phrases = [f"stop probability {step['stop']:.2f}"] if "stop" in step else []
    if "attended" in step:
        phrases.append(f"most attended: {', '.join(step['attended'])}")
    if "cloze" in step:
        phrases.append(f"asked: {step['cloze']}")
    if step.get("resembled"):
        words = (f"{word} ({cosine:.2f})" for word, cosine in step["resembled"])
        phrases.append(f"prompts nearest to: {', '.join(words)}")
    return "; ".join(phrases)
