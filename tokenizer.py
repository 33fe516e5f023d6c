"""Text to token ids and back. Special tokens are only ever added as ids, so text stays text."""

from collections.abc import Iterable
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from data import Cloze, Context
from errors import UserError
from files import read_json, read_text, write_text
from weights import find

SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
# A word, a Chinese character or a sign, with the space before it; or one more space.
WORD = r" ?(?:\p{Han}|[\w&&\P{Han}]+|\S)|\s"


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True  # "</s>" in a text is four characters, not a token
        self.backend = backend
        self.size: int = backend.get_vocab_size()
        ids = {token.content: i for i, token in backend.get_added_tokens_decoder().items()}
        bert = "[CLS]" in ids
        names = ["[CLS]", "[SEP]", "[MASK]"] if bert else ["<s>", "</s>", "<mask>"]
        if not set(names) <= set(ids):
            raise UserError(f"the tokenizer lacks one of the special tokens {' '.join(names)}")
        self.bos, self.eos, self.mask = (ids[name] for name in names)
        self.separator = [self.eos] if bert else [self.eos, self.eos]
        self._seen: dict[str, list[int]] = {}

    @staticmethod
    def load(name: str | Path) -> "Tokenizer":
        path = find(name, "tokenizer.json", "vocab.txt")
        if path.name == "tokenizer.json":
            text = read_text(path)
            try:
                backend = tokenizers.Tokenizer.from_str(text)
            except Exception as error:  # the library raises nothing narrower
                raise UserError(f"{path} is damaged ({error}). Restore it.") from None
            return Tokenizer(backend)
        try:
            lowercase = read_json(find(name, "tokenizer_config.json")).get("do_lower_case", True)
        except UserError:
            lowercase = True  # BERT's default
        wordpiece = tokenizers.BertWordPieceTokenizer(str(path), lowercase=lowercase)
        return Tokenizer(tokenizers.Tokenizer.from_str(wordpiece.to_str()))

    @staticmethod
    def from_words(texts: Iterable[str]) -> "Tokenizer":
        """One token a word, the same at the start of a text as inside it."""
        spaced = normalizers.Sequence([normalizers.Strip(right=False), normalizers.Prepend(" ")])
        split = pre_tokenizers.Split(tokenizers.Regex(WORD), "isolated")
        words = {
            word for text in texts for word, _ in split.pre_tokenize_str(spaced.normalize_str(text))
        }
        vocabulary = {word: i for i, word in enumerate(SPECIALS + sorted(words))}
        backend = tokenizers.Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
        backend.normalizer, backend.pre_tokenizer, backend.decoder = spaced, split, decoders.Fuse()
        backend.add_special_tokens(SPECIALS)
        return Tokenizer(backend)

    def save(self, folder: Path) -> None:
        write_text(folder / "tokenizer.json", self.backend.to_str())

    def encode(self, text: str) -> list[int]:
        """Each question and fact is tokenised once. Do not change the list."""
        if text not in self._seen:
            self._seen[text] = self.backend.encode(text, add_special_tokens=False).ids
        return self._seen[text]

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=True).strip()

    def join(self, context: Context) -> list[int]:
        """`<s> part </s></s> part </s>`"""
        ids = [self.bos]
        for i, part in enumerate(context):
            if i:
                ids += self.separator
            if isinstance(part, Cloze):  # <mask> takes the space before it, as in pretraining
                ids += [*self.encode(part.before.rstrip()), self.mask, *self.encode(part.after)]
            else:
                ids += self.encode(part)
        return [*ids, self.eos]

    def unknown_words(self, text: str) -> list[str]:
        encoding = self.backend.encode(text, add_special_tokens=False)
        unknown = self.backend.token_to_id("<unk>")
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        return [text[start:end].strip() for token, (start, end) in spans if token == unknown]
