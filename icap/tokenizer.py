"""Text to token ids and back. Special tokens are only ever added as ids, so text stays text."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import regex
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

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
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.size: int = max(backend.get_vocab().values()) + 1
        ids = {token.content: i for i, token in backend.get_added_tokens_decoder().items()}
        bert = "[CLS]" in ids
        bos, _, eos, unknown, mask = specials = _BERT_SPECIALS if bert else SPECIALS
        if not {bos, eos, mask} <= set(ids):
            raise UserError(f"the tokenizer lacks one of the special tokens {bos} {eos} {mask}")
        self.bos, self.eos, self.mask = ids[bos], ids[eos], ids[mask]
        self._unknown = ids.get(unknown)
        self._roles = {role: own for role, own in zip(_ROLES, specials, strict=True) if own in ids}
        self.separator = [self.eos] if bert else [self.eos, self.eos]
        self._seen: dict[str, list[int]] = {}
        self._spellings: dict[str, str] = {}

    @staticmethod
    def load(name: str | Path) -> "Tokenizer":
        path = find(name, "tokenizer.json", "vocab.json", "vocab.txt", beside=_SETTINGS)
        try:
            backend = _read_backend(name, path)
        except UserError:
            raise
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"{path} is damaged ({error}). Restore it.") from None
        tokenizer = Tokenizer(backend)
        tokenizer._spellings = _beside(path, "spellings.json")
        return tokenizer

    @staticmethod
    def from_words(texts: Iterable[str]) -> "Tokenizer":
        """Build a tokenizer with one token for each word of these texts."""
        split = regex.compile(WORD).findall
        texts = listed(texts, "the texts")
        words = {word for text in texts if text.strip() for word in split(" " + text.lstrip())}
        vocabulary = {word: i for i, word in enumerate(SPECIALS + sorted(words))}
        backend = tokenizers.Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
        backend.add_special_tokens(SPECIALS)
        # The first word gets a space before it, like every other, and decoding takes that away.
        strip, prepend = normalizers.Strip(right=False), normalizers.Prepend(" ")
        backend.normalizer = normalizers.Sequence([strip, prepend])
        backend.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(WORD), "isolated")
        backend.decoder = decoders.Sequence([decoders.Fuse(), decoders.Strip(" ", left=1)])
        return Tokenizer(backend)

    def save(self, folder: str | Path) -> None:
        """Write the files with which `transformers.AutoTokenizer` encodes a text as `join` does."""
        folder, description, roles = Path(folder), json.loads(self.backend.to_str()), self._roles
        ends = {"sep": [roles["eos_token"], self.eos], "cls": [roles["bos_token"], self.bos]}
        if not description["post_processor"]:
            description["post_processor"] = {"type": "BertProcessing", **ends}
        for token in description["added_tokens"]:
            token["lstrip"] |= token["id"] == self.mask
        write_text(folder / "tokenizer.json", json.dumps(description, ensure_ascii=False))
        write_json(folder / "tokenizer_config.json", roles | _FOR_TRANSFORMERS)
        if self._spellings:
            write_json(folder / "spellings.json", self._spellings)
        else:
            (folder / "spellings.json").unlink(missing_ok=True)

    @property
    def has_whole_words(self) -> bool:
        """Whether each token is a whole word, so that a new word cannot be spelt."""
        return isinstance(self.backend.model, models.WordLevel)

    def _encode(self, text: str) -> list[int]:
        # This keeps "</s>" in a text four characters. It is set here, as a pickle would lose it.
        self.backend.encode_special_tokens = True
        return self.backend.encode(text, add_special_tokens=False).ids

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


def _beside(path: Path, filename: str = "tokenizer_config.json") -> dict[str, Any]:
    """Read a JSON file that a tokenizer's folder may lack."""
    return read_json(path.with_name(filename)) if path.with_name(filename).exists() else {}


def _read_backend(name: str | Path, path: Path) -> tokenizers.Tokenizer:
    """Read a tokenizer.json, or BERT's vocab.txt, or BART's vocab.json with its merges."""
    if path.name == "tokenizer.json":
        return tokenizers.Tokenizer.from_str(read_text(path))
    options, is_bert = _beside(path), path.name == "vocab.txt"
    lines = read_text(path if is_bert else find(name, "merges.txt")).rstrip("\n").split("\n")
    vocabulary = {line.rstrip(): i for i, line in enumerate(lines)} if is_bert else read_json(path)
    # Without the tokens that were added to a vocabulary, our ids would not be the model's.
    added = [token["content"] for token in options.get("added_tokens_decoder", {}).values()]
    if lacking := {*added, *_beside(path, "added_tokens.json")} - vocabulary.keys():
        raise UserError(
            f"{path} lacks the model's added tokens, such as {min(lacking)}. Save the model with a "
            "fast tokenizer, which writes them into tokenizer.json."
        )
    if is_bert:
        lowercase = options.get("do_lower_case", True)
        bert = tokenizers.BertWordPieceTokenizer(vocabulary, lowercase=lowercase)
        return tokenizers.Tokenizer.from_str(bert.to_str())
    merges: Any = [tuple(own.split(" ")) for own in lines if own.strip() and own[:8] != "#version"]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
    backend.add_special_tokens([own for own in SPECIALS if own in vocabulary])
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(options.get("add_prefix_space", False))
    backend.decoder = decoders.ByteLevel()
    return backend
