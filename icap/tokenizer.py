"""Text to token ids and back. Special tokens are only ever added as ids, so text stays text.

A tokenizer is described here as the JSON of `tokenizer.json`, version 1.0. Every release of the
`tokenizers` library reads that, while their Python classes and what they write differ.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import regex
import tokenizers

from data import Cloze, Context
from icap.errors import UserError
from icap.files import read_json, read_text, write_json, write_text
from icap.hub import find
from icap.text import listed

SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_BERT_SPECIALS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
_SETTINGS = ("tokenizer_config.json", "added_tokens.json")  # A model may lack these files.
_ROLES = ["bos_token", "pad_token", "eos_token", "unk_token", "mask_token"]  # in the same order
_SCRIPTS = """Han Hiragana Katakana Bopomofo Yi Thai Lao Khmer Myanmar Tai_Tham Tai_Le New_Tai_Lue
Javanese Balinese"""  # These scripts are written without spaces.
_UNSPACED = "".join(rf"\p{{{script}}}" for script in _SCRIPTS.split())
# A token is a word, a sign or one character of those scripts, with the space before it. Any further
# space is a token of its own.
WORD = rf" ?(?:(?:(?![{_UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}_])+|\S)|\s"
_SHOWN_WORD = rf"[^\s{_UNSPACED}]+|\X(?<!\s)"  # For display, a word keeps its punctuation.
_FOR_TRANSFORMERS: dict[str, Any] = {
    "tokenizer_class": "PreTrainedTokenizerFast",  # BART's own class would ignore our vocabulary.
    "model_input_names": ["input_ids", "attention_mask"],
    "clean_up_tokenization_spaces": False,
}


class Tokenizer:
    def __init__(self, backend: Any, description: str | None = None) -> None:
        self._description = description or backend.to_str()
        self._options = {"add_special_tokens": False}
        # With encode_special_tokens, "</s>" in a text is four characters and not a token.
        if hasattr(backend, "compile"):  # This is tokenizers 1.0 or later.
            backend.truncation = backend.padding = None
            backend = backend.compile()
            self._options["encode_special_tokens"] = True
            added = backend.added_tokens
        else:
            backend.no_truncation()
            backend.no_padding()
            backend.encode_special_tokens = True
            added = backend.get_added_tokens_decoder()
        self.backend = backend
        self.size: int = max(backend.get_vocab().values()) + 1
        ids = {token.content: i for i, token in added.items()}
        bert = "[CLS]" in ids
        bos, _, eos, unknown, mask = _BERT_SPECIALS if bert else SPECIALS
        if not {bos, eos, mask} <= set(ids):
            raise UserError(f"the tokenizer lacks one of the special tokens {bos} {eos} {mask}")
        self.bos, self.eos, self.mask = ids[bos], ids[eos], ids[mask]
        self._unknown = ids.get(unknown)
        self._specials = dict(zip(_ROLES, _BERT_SPECIALS if bert else SPECIALS, strict=True))
        self.separator = [self.eos] if bert else [self.eos, self.eos]
        self._seen: dict[str, list[int]] = {}
        self._spellings: dict[str, str] = {}

    @staticmethod
    def load(name: str | Path) -> "Tokenizer":
        path = find(name, "tokenizer.json", "vocab.json", "vocab.txt", beside=_SETTINGS)
        description = read_text(path)
        try:
            if path.name == "vocab.json":
                description = _byte_pairs(path, find(name, "merges.txt"))
            elif path.name == "vocab.txt":
                description = _word_pieces(path, description)
            backend = tokenizers.Tokenizer.from_str(description)
        except UserError:
            raise
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"{path} is damaged ({error}). Restore it.") from None
        tokenizer = Tokenizer(backend, description)
        if path.name != "tokenizer.json":  # That file holds its own added tokens.
            _refuse_added_tokens(path, tokenizer.backend.get_vocab())
        if (spellings := path.with_name("spellings.json")).exists():
            tokenizer._spellings = read_json(spellings)
        return tokenizer

    @staticmethod
    def from_words(texts: Iterable[str]) -> "Tokenizer":
        """Build a tokenizer with one token for each word of these texts."""
        split = regex.compile(WORD).findall
        texts = listed(texts, "the texts")
        words = {word for text in texts if text.strip() for word in split(" " + text.lstrip())}
        vocabulary = {word: i for i, word in enumerate(SPECIALS + sorted(words))}
        strip = {"type": "Strip", "strip_left": True, "strip_right": False}
        prepend = {"type": "Prepend", "prepend": " "}
        unprepend = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
        pattern = {"pattern": {"Regex": WORD}, "behavior": "Isolated", "invert": False}
        description = _describe(
            {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
            normalizer={"type": "Sequence", "normalizers": [strip, prepend]},
            pre_tokenizer={"type": "Split", **pattern},
            decoder={"type": "Sequence", "decoders": [{"type": "Fuse"}, unprepend]},
        )
        return Tokenizer(tokenizers.Tokenizer.from_str(description), description)

    def __getstate__(self) -> tuple[str, dict[str, str]]:
        """Pickle the description, because not every release of `tokenizers` can pickle its own."""
        return self._description, self._spellings

    def __setstate__(self, state: tuple[str, dict[str, str]]) -> None:
        Tokenizer.__init__(self, tokenizers.Tokenizer.from_str(state[0]), state[0])
        self._spellings = state[1]

    def save(self, folder: str | Path) -> None:
        """Write the files with which `transformers.AutoTokenizer` encodes a text as `join` does."""
        folder, description = Path(folder), json.loads(self._description)
        specials = self._specials
        ends = {"cls": [specials["bos_token"], self.bos], "sep": [specials["eos_token"], self.eos]}
        if not description.get("post_processor"):
            description["post_processor"] = {"type": "BertProcessing", **ends}
        added = {token["content"]: token for token in description["added_tokens"]}
        added[specials["mask_token"]]["lstrip"] = True
        write_text(folder / "tokenizer.json", json.dumps(description, ensure_ascii=False))
        config = {role: token for role, token in specials.items() if token in added}
        write_json(folder / "tokenizer_config.json", config | _FOR_TRANSFORMERS)
        if self._spellings:
            write_json(folder / "spellings.json", self._spellings)
        else:
            (folder / "spellings.json").unlink(missing_ok=True)

    @property
    def has_whole_words(self) -> bool:
        """Whether each token is a whole word, so that a new word cannot be spelt."""
        return json.loads(self._description)["model"].get("type") == "WordLevel"

    def _encode(self, text: str) -> list[int]:
        return self.backend.encode(text, **self._options).ids

    def encode(self, text: str) -> list[int]:
        """Return the text's token ids. The list is cached, so do not change it."""
        if text not in self._seen:
            self._seen[text] = self._encode(text)
        return self._seen[text]

    def decode(self, ids: list[int]) -> str:
        text = self.backend.decode(ids, skip_special_tokens=True).strip()
        if not self._spellings:
            return text
        pieces, words = text.split(), []
        while pieces:  # Each pass restores the spelling of the longest known run of words.
            stretches = (" ".join(pieces[:n]) for n in range(len(pieces), 0, -1))
            said = next((stretch for stretch in stretches if stretch in self._spellings), pieces[0])
            words.append(self._spellings.get(said, said))
            pieces = pieces[len(said.split()) :]
        return " ".join(words)

    def word(self, token: int) -> str:
        """Return one token as text, for display. Special tokens are shown too."""
        return self.backend.decode([token], skip_special_tokens=False).strip() or "(space)"

    def learn_spellings(self, texts: Iterable[str]) -> None:
        """Make `decode` write these texts and their words as they are written here.

        WordPiece loses case, accents and spacing: "St. Éloi" would come back as "st. eloi", and
        Chinese with a space after each character. Most other tokenizers have nothing to learn.
        """
        self._spellings = {}
        known = {part for text in texts for part in (text.strip(), *text.split())}
        ids = {text: self._encode(text) for text in sorted(known)}
        said = {self.decode(own): text for text, own in ids.items() if self._unknown not in own}
        self._spellings = {lossy: text for lossy, text in said.items() if lossy not in known}

    def join(self, context: Context) -> list[int]:
        """Encode a context as `<s> part </s></s> part </s>`."""
        if isinstance(context, str | Cloze):
            raise UserError(f"a context must be a tuple of parts, such as ({context!r},)")
        ids = [self.bos]
        for i, part in enumerate(context):
            if i:
                ids += self.separator
            if isinstance(part, Cloze):  # <mask> takes the space before it, as in pretraining.
                ids += [*self.encode(part.before.rstrip()), self.mask, *self.encode(part.after)]
            else:
                ids += self.encode(part)
        return [*ids, self.eos]

    def words(self, text: str, pattern: str = _SHOWN_WORD) -> list[tuple[str, range]]:
        """Return each word of the text, with the range of its tokens."""
        words, start, total = [], 0, len(self.encode(text))
        for word in regex.finditer(pattern, text):
            stop = min(max(start, len(self._encode(text[: word.end()]))), total)
            words.append((word[0].strip(), range(start, stop)))
            start = stop
        return words

    def unknown_words(self, text: str) -> list[str]:
        ids = self.encode(text)
        words = self.words(text, WORD) if self._unknown in ids else []
        return [word for word, own in words if any(ids[i] == self._unknown for i in own)]


def _describe(model: dict[str, Any], **steps: object) -> str:
    """Return the text of a tokenizer.json for this model and these processing steps."""
    options = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    specials = _BERT_SPECIALS if model["type"] == "WordPiece" else SPECIALS
    added = [
        {"id": i, "content": token, **options, "special": True}
        for token, i in model["vocab"].items()
        if token in specials
    ]
    description = {"version": "1.0", "added_tokens": added, **steps, "model": model}
    return json.dumps(description, ensure_ascii=False)


def _options(path: Path, filename: str = "tokenizer_config.json") -> dict[str, Any]:
    return read_json(path.with_name(filename)) if path.with_name(filename).exists() else {}


def _refuse_added_tokens(path: Path, vocabulary: dict[str, int]) -> None:
    """Without the tokens that were added to a vocabulary, our ids would not be the model's."""
    listed_too = _options(path).get("added_tokens_decoder", {}).values()
    added = [*_options(path, "added_tokens.json"), *(token["content"] for token in listed_too)]
    if lacking := [token for token in added if token not in vocabulary]:
        raise UserError(
            f"{path} lacks the model's added tokens, such as {lacking[0]}. Save the model with a "
            "fast tokenizer, which writes them into tokenizer.json."
        )


def _byte_pairs(path: Path, merges_path: Path) -> str:
    """Describe BART's and RoBERTa's tokenizer, from vocab.json and merges.txt."""
    lines = read_text(merges_path).split("\n")
    merges = [line for line in lines if line.strip() and not line.startswith("#version")]
    space = _options(path).get("add_prefix_space", False)
    as_bytes = {"type": "ByteLevel", "add_prefix_space": space, "trim_offsets": True}
    model = {"type": "BPE", "vocab": read_json(path), "merges": merges}
    return _describe(model, pre_tokenizer=as_bytes, decoder=as_bytes)


def _word_pieces(path: Path, text: str) -> str:
    """Describe BERT's tokenizer, from vocab.txt."""
    vocabulary = {line.rstrip(): i for i, line in enumerate(text.rstrip("\n").split("\n"))}
    pieces = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    lowercase = _options(path).get("do_lower_case", True)
    cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None}
    return _describe(
        {"type": "WordPiece", "vocab": vocabulary, "unk_token": "[UNK]", **pieces},
        normalizer={"type": "BertNormalizer", "lowercase": lowercase, **cleaning},
        pre_tokenizer={"type": "BertPreTokenizer"},
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
    )
