"""Text to token ids and back. Special tokens are only ever added as ids, so text stays text."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import regex
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from icap.errors import UserError, listed
from icap.files import read_json, read_lines, read_text, write, write_json

_ROLES = ("bos_token", "pad_token", "eos_token", "unk_token", "mask_token")
SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_BERT_SPECIALS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
_SCRIPTS = """Han Hiragana Katakana Bopomofo Yi Thai Lao Khmer Myanmar Tai_Tham Tai_Le New_Tai_Lue
Javanese Balinese Tibetan"""  # These scripts are written without spaces.
_UNSPACED = "".join(rf"\p{{{script}}}" for script in _SCRIPTS.split())
# A word is what stands between spaces, or one character of those scripts. It keeps its punctuation.
WORD = rf"[^\s{_UNSPACED}]+|\X(?<!\s)"
_LETTER = rf"(?:(?![{_UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}_])"
TOKEN = rf" ?(?:{_LETTER}+|\S)|\s"  # a run of letters or one sign, with the space before it
# Each of these options of tokenizer_config.json sets an attribute of one part of the tokenizer.
_OPTIONS = {
    "do_lower_case": ("normalizer", "lowercase"),
    "strip_accents": ("normalizer", "strip_accents"),
    "tokenize_chinese_chars": ("normalizer", "handle_chinese_chars"),
    "add_prefix_space": ("pre_tokenizer", "add_prefix_space"),
}
_CLASSES = r"(\w*Bert|Electra|Bart|Roberta|GPT2|PreTrained)Tokenizer(Fast)?|TokenizersBackend"


def words_in(sentence: str) -> list["regex.Match[str]"]:
    """Find the words of a fact. A single word, such as "father(Al,Bo)", is cut into characters."""
    words = list(regex.finditer(WORD, sentence))
    return words if len(words) > 1 else list(regex.finditer(r"\X", sentence))


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, options: dict[str, Any]) -> None:
        """`options` may name the special tokens, as in {"bos_token": "<s>"}."""
        self.backend = backend
        backend.no_truncation()
        backend.no_padding()
        usual = _BERT_SPECIALS if isinstance(backend.model, models.WordPiece) else SPECIALS
        ends = {"bos_token": options.get("cls_token"), "eos_token": options.get("sep_token")}
        self._roles: dict[str, str] = {}
        for role, default in zip(_ROLES, usual, strict=True):
            token: Any = ends.get(role) or options.get(role) or default
            token = token["content"] if isinstance(token, dict) else token
            if backend.token_to_id(token) is not None:
                self._roles[role] = token
            elif role not in ("pad_token", "unk_token"):
                raise UserError(f"the tokenizer lacks the special token {token}")
        marked = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_special_tokens([token for token in self._roles.values() if token not in marked])
        ids: dict[str, Any] = {
            role: backend.token_to_id(token) for role, token in self._roles.items()
        }
        self.bos: int = ids["bos_token"]
        self.eos: int = ids["eos_token"]
        self.mask: int = ids["mask_token"]
        self._unknown = ids.get("unk_token")
        self.separator = [self.eos] if self._roles["eos_token"] == "[SEP]" else [self.eos] * 2
        self.size: int = max(backend.get_vocab().values()) + 1
        self.has_whole_words = isinstance(backend.model, models.WordLevel)  # It cannot spell.
        self._seen: dict[str, list[int]] = {}
        self._spellings: dict[str, str] = {}

    @staticmethod
    def load(folder: Path, prefix_space: bool = False) -> "Tokenizer":
        """Read a model's tokenizer. An option that changes the ids is honoured or refused.

        To BART, "carpets" and " carpets" begin with different tokens. With `prefix_space`, every
        text is read as if a space stood before it, so a model can copy a word to its start.
        """
        options = read_json(folder / "special_tokens_map.json", {})
        options |= read_json(folder / "tokenizer_config.json", {})
        options |= {"add_prefix_space": True} if prefix_space else {}
        backend = _read_backend(folder, options)
        for option, (part, attribute) in _OPTIONS.items():
            if option in options and hasattr(getattr(backend, part), attribute):
                setattr(getattr(backend, part), attribute, options[option])
        added = [token["content"] for token in options.get("added_tokens_decoder", {}).values()]
        added += read_json(folder / "added_tokens.json", {})
        lacking = [token for token in added if backend.token_to_id(token) is None]
        refused = {
            "never_split": options.get("never_split"),
            "no do_basic_tokenize": not options.get("do_basic_tokenize", True),
            "another tokenizer_class": not regex.fullmatch(
                _CLASSES, options.get("tokenizer_class") or "BartTokenizer"
            ),
            f"added tokens outside tokenizer.json, such as {''.join(lacking[:1])}": lacking,
        }
        for what in filter(refused.get, refused):
            raise UserError(f"the tokenizer in {folder} has {what}, which is not implemented")
        tokenizer = Tokenizer(backend, options)
        tokenizer._spellings = read_json(folder / "spellings.json", {})
        return tokenizer

    @staticmethod
    def from_words(texts: Iterable[str]) -> "Tokenizer":
        """Build a tokenizer for a model from scratch, with one token for each word or sign.

        A token must not depend on where it stands. So a word always gets a space before it, as in
        "[ Red 2]", and a sign never has one. Decoding takes such spaces out again.
        """
        before_word = tokenizers.Regex(rf"(?!{_LETTER})\S\K(?={_LETTER})")
        steps = [normalizers.Strip(right=False), normalizers.Prepend(" ")]
        normalizer = normalizers.Sequence([*steps, normalizers.Replace(before_word, " ")])
        splitter = pre_tokenizers.Split(tokenizers.Regex(rf" {_LETTER}+|[\s\S]"), "isolated")
        texts = listed(texts, "the texts")
        spaced = map(normalizer.normalize_str, texts)
        words = {word for text in spaced for word, _ in splitter.pre_tokenize_str(text)}
        vocabulary = {word: i for i, word in enumerate(SPECIALS + sorted(words))}
        backend = tokenizers.Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
        backend.normalizer = normalizer
        backend.pre_tokenizer = splitter
        backend.decoder = decoders.Sequence([decoders.Fuse(), decoders.Strip(" ", left=1)])
        tokenizer = Tokenizer(backend, {})
        tokenizer.learn_spellings(texts)
        return tokenizer

    def save(self, folder: Path) -> None:
        """Write the files with which `transformers.AutoTokenizer` encodes a text as `join` does."""
        roles = self._roles
        description = json.loads(self.backend.to_str())
        ends = {"sep": [roles["eos_token"], self.eos], "cls": [roles["bos_token"], self.bos]}
        if not description["post_processor"]:
            description["post_processor"] = {"type": "BertProcessing", **ends}
        for token in description["added_tokens"]:
            token["lstrip"] |= token["id"] == self.mask
        options = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # BART's own would ignore our words.
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            # Without this, `transformers` 4 would overrule tokenizer.json.
            "add_prefix_space": getattr(self.backend.pre_tokenizer, "add_prefix_space", False),
        }
        write(folder / "tokenizer.json", json.dumps(description, ensure_ascii=False))
        write_json(folder / "tokenizer_config.json", roles | options)
        if self._spellings:
            write_json(folder / "spellings.json", self._spellings)

    def encode(self, text: str) -> list[int]:
        """Return the text's token ids. The list is cached, so do not change it."""
        if text not in self._seen:
            (self._seen[text],) = self.encode_all([text])
        return self._seen[text]

    def encode_all(self, texts: Iterable[str]) -> list[list[int]]:
        """Encode many texts at once, which is faster. They are not cached."""
        # This keeps "</s>" in a text four characters. It is set here, as a pickle would lose it.
        self.backend.encode_special_tokens = True
        encodings = self.backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: list[int]) -> str:
        text = self.backend.decode(ids, skip_special_tokens=True).strip()
        if not self._spellings:
            return text
        pieces = text.split()
        words = []
        while pieces:  # Each pass restores the spelling of the longest known run of words.
            stretches = (" ".join(pieces[:n]) for n in range(len(pieces), 0, -1))
            known = next((run for run in stretches if run in self._spellings), pieces[0])
            words.append(self._spellings.get(known, known))
            pieces = pieces[len(known.split()) :]
        return " ".join(words)

    def word(self, token: int) -> str:
        """Return one token as text, for display. Special tokens are shown too."""
        return self.backend.decode([token], skip_special_tokens=False).strip() or "(space)"

    def learn_spellings(self, texts: Iterable[str]) -> None:
        """Make `decode` write these texts and their words as they are written here.

        WordPiece loses case, accents and spacing: "St. Éloi" would come back as "st. eloi", and
        Chinese with a space after each character. BART's tokenizer has nothing to learn.
        """
        self._spellings = {}
        known = {part for text in texts for part in (text.strip(), *text.split())}
        encoded = zip(sorted(known), self.encode_all(sorted(known)), strict=True)
        texts_of = {self.decode(ids): text for text, ids in encoded if self._unknown not in ids}
        self._spellings = {lossy: text for lossy, text in texts_of.items() if lossy not in known}

    def join(self, context: Sequence[str | tuple[str, str]]) -> list[int]:
        """Encode a context as `<s> part </s></s> part </s>`. A part is a text or a cloze."""
        if isinstance(context, str) or hasattr(context, "before"):
            raise UserError(f"a context must be a tuple of parts, such as ({context!r},)")
        ids = [self.bos]
        for i, part in enumerate(context):
            if i:
                ids += self.separator
            if isinstance(part, str):
                ids += self.encode(part)
            else:  # <mask> takes the space before it, as in pretraining.
                before, after = part
                ids += [*self.encode(before.rstrip()), self.mask, *self.encode(after)]
        return [*ids, self.eos]

    def words(self, text: str, pattern: str = WORD) -> list[tuple[str, range]]:
        """Return each word of the text as `pattern` matches it, with the range of its tokens."""
        matches = list(regex.finditer(pattern, text))
        beginnings = self.encode_all(text[: match.end()] for match in matches)
        words = []
        start = 0
        for match, beginning in zip(matches, beginnings, strict=True):
            stop = min(max(start, len(beginning)), len(self.encode(text)))
            words.append((match[0], range(start, stop)))
            start = stop
        return words

    def unknown_words(self, text: str) -> list[str]:
        ids = self.encode(text)
        words = self.words(text, TOKEN) if self._unknown in ids else []
        return [
            word.strip() for word, span in words if self._unknown in ids[span.start : span.stop]
        ]


def _read_backend(folder: Path, options: dict[str, Any]) -> tokenizers.Tokenizer:
    """Read tokenizer.json, or else BERT's vocab.txt, or else BART's vocab.json with its merges."""
    if (folder / "tokenizer.json").exists():
        return tokenizers.Tokenizer.from_str(json.dumps(read_json(folder / "tokenizer.json")))
    if (folder / "vocab.txt").exists():
        words = read_text(folder / "vocab.txt").rstrip("\n").split("\n")
        if "do_lower_case" not in options and any(regex.fullmatch("[A-Z][a-z]+", w) for w in words):
            raise UserError(f"{folder} has capital letters, so it needs the option do_lower_case")
        vocabulary = {word.rstrip(): i for i, word in enumerate(words)}
        loaded = tokenizers.BertWordPieceTokenizer(vocabulary, options.get("unk_token", "[UNK]"))
    elif (folder / "vocab.json").exists():
        lines = read_lines(folder / "merges.txt").values()
        merges = [tuple(line.split(" ")) for line in lines if not line.startswith("#version")]
        loaded = tokenizers.ByteLevelBPETokenizer(read_json(folder / "vocab.json"), merges)
    else:
        raise UserError(f"{folder} has no tokenizer.json, vocab.txt or vocab.json")
    return tokenizers.Tokenizer.from_str(loaded.to_str())
