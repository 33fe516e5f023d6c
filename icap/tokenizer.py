"""Text to token ids and back. Special tokens are only ever added as ids, so text stays text."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import regex
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from icap.errors import UserError
from icap.files import write_json, write_text
from icap.lists import listed
from icap.text import UNSPACED, WORD
from icap.tokenizer_files import BART_ROLES, read_tokenizer

SPECIALS = list(BART_ROLES.values())
# For a model from scratch, a word's signs are tokens of their own. A token has the space before it,
# and any further space is a token too.
TOKEN = rf" ?(?:(?:(?![{UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}_])+|\S)|\s"
_FOR_TRANSFORMERS: dict[str, Any] = {
    "tokenizer_class": "PreTrainedTokenizerFast",  # BART's own class would ignore our vocabulary.
    "model_input_names": ["input_ids", "attention_mask"],
    "clean_up_tokenization_spaces": False,
}


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, roles: dict[str, str]) -> None:
        """`roles` names the special tokens, as in {"bos_token": "<s>"}."""
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.size: int = max(backend.get_vocab().values()) + 1
        ids: dict[str, Any] = {role: backend.token_to_id(token) for role, token in roles.items()}
        for role in ("bos_token", "eos_token", "mask_token"):
            if ids[role] is None:
                raise UserError(f"the tokenizer lacks the special token {roles[role]}")
        self.bos: int = ids["bos_token"]
        self.eos: int = ids["eos_token"]
        self.mask: int = ids["mask_token"]
        self._unknown = ids["unk_token"]
        self._roles = {role: token for role, token in roles.items() if ids[role] is not None}
        self.separator = [self.eos] if roles["eos_token"] == "[SEP]" else [self.eos, self.eos]
        self._seen: dict[str, list[int]] = {}
        self._spellings: dict[str, str] = {}

    @staticmethod
    def load(name: str | Path) -> "Tokenizer":
        backend, roles, spellings = read_tokenizer(name)
        tokenizer = Tokenizer(backend, roles)
        tokenizer._spellings = spellings
        return tokenizer

    @staticmethod
    def from_words(texts: Iterable[str]) -> "Tokenizer":
        """Build a tokenizer with one token for each word of these texts."""
        split = regex.compile(TOKEN).findall
        texts = listed(texts, "the texts")
        words = {word for text in texts if text.strip() for word in split(" " + text.lstrip())}
        vocabulary = {word: i for i, word in enumerate(SPECIALS + sorted(words))}
        backend = tokenizers.Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
        backend.add_special_tokens(SPECIALS)
        # The first word gets a space before it, like every other, and decoding takes that away.
        steps = [normalizers.Strip(right=False), normalizers.Prepend(" ")]
        backend.normalizer = normalizers.Sequence(steps)
        backend.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(TOKEN), "isolated")
        backend.decoder = decoders.Sequence([decoders.Fuse(), decoders.Strip(" ", left=1)])
        return Tokenizer(backend, BART_ROLES)

    def add_prefix_space(self) -> None:
        """Read every text as if a space stood before it. A saved tokenizer goes on doing so.

        To BART, "carpets" and " carpets" begin with different tokens. With the space, a model that
        begins its answer or its fact with a word from its input can simply copy that word.
        """
        splitter = self.backend.pre_tokenizer
        if isinstance(splitter, pre_tokenizers.ByteLevel):  # To the others, it makes no difference.
            splitter.add_prefix_space = True
            self._seen.clear()

    def save(self, folder: str | Path) -> None:
        """Write the files with which `transformers.AutoTokenizer` encodes a text as `join` does."""
        folder = Path(folder)
        roles = self._roles
        description = json.loads(self.backend.to_str())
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
        return self.encode_all([text])[0]

    def encode(self, text: str) -> list[int]:
        """Return the text's token ids. The list is cached, so do not change it."""
        if text not in self._seen:
            self._seen[text] = self._encode(text)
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
        Chinese with a space after each character. Most other tokenizers have nothing to learn.
        """
        self._spellings = {}
        known = {part for text in texts for part in (text.strip(), *text.split())}
        ids = {text: self._encode(text) for text in sorted(known)}
        texts_of = {self.decode(ids[text]): text for text in ids if self._unknown not in ids[text]}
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
        """Return each word of the text, with the range of its tokens."""
        words = []
        start = 0
        total = len(self.encode(text))
        for word in regex.finditer(pattern, text):
            stop = min(max(start, len(self._encode(text[: word.end()]))), total)
            words.append((word[0].strip(), range(start, stop)))
            start = stop
        return words

    def unknown_words(self, text: str) -> list[str]:
        ids = self.encode(text)
        words = self.words(text, TOKEN) if self._unknown in ids else []
        return [word for word, span in words if any(ids[i] == self._unknown for i in span)]
