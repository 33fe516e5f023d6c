"""Users' text: tidying it, checking it, and telling when two spellings look the same."""

import re
import unicodedata

import regex

from icap.errors import UserError

_MOST_CHARACTERS = 50_000  # No model here reads a longer text, and tokenising it takes time.
_IGNORABLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")
# Joiners and variation selectors show nothing themselves, but they shape Persian, Hindi and emoji.
_SHAPING = r"\p{Join_Control}\p{Variation_Selector}"
_INVISIBLE = regex.compile(rf"(?![{_SHAPING}])\p{{Default_Ignorable_Code_Point}}")
_PLAIN_MARKS = {"'": "‘’‚‛ʼʻʹ′`´", '"': "“”„‟″", "-": "‐‑‒–—―−"}
_PLAIN_MARK = {ord(mark): plain for plain, marks in _PLAIN_MARKS.items() for mark in marks}
# These Cyrillic and Greek letters are drawn like Latin ones.
_LATIN_TWIN = str.maketrans(
    "АВЕЅІЈКМНОРСТХаеѕіјорсухΑΒΕΖΗΙΚΜΝΟΡΤΥΧο", "ABESIJKMHOPCTXaesijopcyxABEZHIKMNOPTYXo"
)
_SCRIPTS = """Han Hiragana Katakana Bopomofo Yi Thai Lao Khmer Myanmar Tai_Tham Tai_Le New_Tai_Lue
Javanese Balinese Tibetan"""  # These scripts are written without spaces.
UNSPACED = "".join(rf"\p{{{script}}}" for script in _SCRIPTS.split())
# A word is what stands between spaces, or one character of those scripts. It keeps its punctuation.
WORD = rf"[^\s{UNSPACED}]+|\X(?<!\s)"


def words_in(sentence: str) -> list["regex.Match[str]"]:
    """Find the words of a fact. A single word, such as "father(Al,Bo)", is cut into characters."""
    words = list(regex.finditer(WORD, sentence))
    return words if len(words) > 1 else list(regex.finditer(r"\X", sentence))


def tidy(text: str) -> str:
    """Give the text single spaces and one Unicode form."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def visible(text: str) -> str:
    """Drop the characters that show nothing, such as a zero-width space or a soft hyphen."""
    return text if text.isascii() else _INVISIBLE.sub("", text)


def look(text: str) -> str:
    """Return a key that is equal for spellings that look the same, as do O’Connor and O'Connor."""
    text = text.translate(_PLAIN_MARK)
    if text.isascii():
        return text
    text = "".join(map(_plain_form, _IGNORABLE.sub("", text)))
    if re.search("[A-Za-z]", text):  # A name that is all Cyrillic or Greek is meant to be so.
        text = text.translate(_LATIN_TWIN)
    return tidy(text)


def _plain_form(character: str) -> str:
    """Undo a ligature or a full-width form. A superscript stays, because 10² is not 102."""
    if unicodedata.decomposition(character).startswith(("<compat>", "<wide>", "<narrow>")):
        return unicodedata.normalize("NFKC", character)
    return character


def counted(number: int, noun: str) -> str:
    """Return "1 hop" or "2 hops"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def clean_text(value: object, what: str, origin: str) -> str:
    """Tidy a user's text, or refuse it. `what` and `origin` name the text in the message."""
    if not isinstance(value, str):
        raise UserError(f"{origin}: {what} must be text or a number")
    if len(value) > _MOST_CHARACTERS:
        raise UserError(f"{origin}: {what} is too long: over {_MOST_CHARACTERS:,} characters")
    if re.search(r"[\ud800-\udfff]", value):
        raise UserError(f"{origin}: {what} has half of a \\u surrogate pair, which is not text")
    if not value.strip():
        raise UserError(f"{origin}: {what} is empty")
    return tidy(value)
