"""What can be told of one step of recall: the stopper, the attention and the prompts."""

from typing import Any

from data import Cloze
from icap.attention import nearest_words, word_attention
from prompter import ICap, Method

Step = dict[str, Any]  # docs/formats.md lists the keys.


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
    return step


def details(step: Step) -> str:
    """Put a step's description into words."""
    phrases = [f"stop probability {step['stop']:.2f}"] if "stop" in step else []
    if "attended" in step:
        phrases.append(f"most attended: {', '.join(step['attended'])}")
    if "cloze" in step:
        phrases.append(f"asked: {step['cloze']}")
    if "nearest" in step:
        # A word that is nearest to several prompts keeps its best cosine.
        cosines = dict(sorted(step["nearest"], key=lambda pair: pair[1]))
        best = sorted(cosines, key=lambda word: -cosines[word])[:4]
        phrases.append("prompts nearest to: " + ", ".join(f"{w} ({cosines[w]:.2f})" for w in best))
    return "; ".join(phrases)
