"""Reading a model's tokenizer, with the options that `transformers` takes from its other files."""

import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from icap.errors import UserError
from icap.files import read_json, read_text
from icap.hub import find, look_for

_ROLES = ("bos_token", "pad_token", "eos_token", "unk_token", "mask_token")
BART_ROLES = dict(zip(_ROLES, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"], strict=True))
_BERT_ROLES = dict(zip(_ROLES, ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"], strict=True))
_OPTION_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# For these classes, `transformers` lets the options overrule what tokenizer.json says.
_BERT_CLASSES = r"(Distil|Mobile|Squeeze|Conv)?BertTokenizer(Fast)?|ElectraTokenizer(Fast)?"
_BART_CLASSES = r"(Bart|Roberta|GPT2|Longformer|LED)Tokenizer(Fast)?"
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")  # These take the file as it is.
_DEFAULT_CLASS = {"bert": "BertTokenizer", "roberta": "RobertaTokenizer", "bart": "BartTokenizer"}
Options = dict[str, Any]


def read_tokenizer(name: str | Path) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[str, str]]:
    """Return the tokenizer, its special tokens by role, and the spellings that a run has saved."""
    # A vocabulary alone does not say how to use it, so the files beside it are fetched first.
    if not look_for(name, "tokenizer.json", "tokenizer_config.json", download=False):
        for filename in (*_OPTION_FILES, "tokenizer.json"):
            look_for(name, filename)
    path = find(name, "tokenizer.json", "vocab.json", "vocab.txt")
    try:
        options = _beside(path, "special_tokens_map.json") | _beside(path, "tokenizer_config.json")
        if path.name == "tokenizer.json":
            backend = tokenizers.Tokenizer.from_str(read_text(path))
        else:
            backend = _from_vocabulary(name, path, options)
        roles = _roles(backend, options)
        _apply(options, backend, path)
        _add_tokens(backend, path, options, roles)
    except UserError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"{path} is damaged ({error}). Restore it.") from None
    return backend, roles, _beside(path, "spellings.json")


def _beside(path: Path, filename: str) -> Options:
    """Read a JSON file that a tokenizer's folder may lack."""
    return read_json(path.with_name(filename)) if path.with_name(filename).exists() else {}


def _from_vocabulary(name: str | Path, path: Path, options: Options) -> tokenizers.Tokenizer:
    """Read BERT's vocab.txt, or BART's vocab.json with its merges."""
    if path.name == "vocab.json":
        lines = read_text(find(name, "merges.txt")).split("\n")
        lines = [line for line in lines if line.strip() and not line.startswith("#version")]
        merges: Any = [tuple(line.split(" ")) for line in lines]
        backend = tokenizers.Tokenizer(models.BPE(read_json(path), merges))
        backend.decoder = decoders.ByteLevel()
        return backend
    words = [line.rstrip() for line in read_text(path).rstrip("\n").split("\n")]
    if "do_lower_case" not in options and any(re.fullmatch("[A-Z][a-z]+", w) for w in words):
        raise UserError(
            f"{path} has capital letters, but nothing says whether the model reads them. "
            'Put a tokenizer_config.json beside it, with {"do_lower_case": false} if it does.'
        )
    unknown = _content(options.get("unk_token")) or "[UNK]"
    vocabulary = {word: i for i, word in enumerate(words)}
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    backend.decoder = decoders.WordPiece()
    return backend


def _content(token: str | Options | None) -> str | None:
    """A token is stored as its text, or as an object that has the text."""
    return token["content"] if isinstance(token, dict) else token


def _roles(backend: tokenizers.Tokenizer, options: Options) -> dict[str, str]:
    """Name the special tokens. A text starts with `cls_token` and ends with `sep_token`."""
    has_bart_start = backend.token_to_id("<s>") is not None
    has_bert_start = backend.token_to_id("[CLS]") is not None
    is_bert = has_bert_start and (isinstance(backend.model, models.WordPiece) or not has_bart_start)
    named = {role: options.get(role) for role in _ROLES}
    named["bos_token"] = options.get("cls_token") or named["bos_token"]
    named["eos_token"] = options.get("sep_token") or named["eos_token"]
    usual = _BERT_ROLES if is_bert else BART_ROLES
    return {role: _content(named[role]) or usual[role] for role in _ROLES}


def _apply(options: Options, backend: tokenizers.Tokenizer, path: Path) -> None:
    """Set how a text is normalised and cut into words. Refuse options that we do not have."""
    if path.name == "tokenizer.json":
        usual = _DEFAULT_CLASS.get(_beside(path, "config.json").get("model_type", ""))
    else:
        usual = "BertTokenizer" if path.name == "vocab.txt" else "BartTokenizer"
    kind = options.get("tokenizer_class") or _beside(path, "config.json").get("tokenizer_class")
    kind = kind or usual or _PLAIN_CLASSES[0]
    if options.get("never_split") or not options.get("do_basic_tokenize", True):
        raise UserError(f"{path.parent} has never_split or no do_basic_tokenize: not implemented")

    if re.fullmatch(_BERT_CLASSES, kind) and isinstance(backend.model, models.WordPiece):
        # Where only tokenizer.json says whether to lowercase, that is what the model learnt with.
        stored: Any = backend.normalizer
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=options.get(
                "tokenize_chinese_chars", getattr(stored, "handle_chinese_chars", True)
            ),
            strip_accents=options.get("strip_accents", getattr(stored, "strip_accents", None)),
            lowercase=options.get("do_lower_case", getattr(stored, "lowercase", True)),
        )
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif re.fullmatch(_BART_CLASSES, kind) and isinstance(backend.model, models.BPE):
        adds_space = getattr(backend.pre_tokenizer, "add_prefix_space", False)
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(
            options.get("add_prefix_space", adds_space)
        )
    elif path.name != "tokenizer.json" or (kind not in _PLAIN_CLASSES and kind != usual):
        raise UserError(f"{path.parent} has the tokenizer_class {kind}, which is not implemented")


def _add_tokens(
    backend: tokenizers.Tokenizer, path: Path, options: Options, roles: dict[str, str]
) -> None:
    """Mark the special tokens, and those that were added. Refuse any that has no id here."""
    added: list[Options] = [{"content": content} for content in _beside(path, "added_tokens.json")]
    added += options.get("added_tokens_decoder", {}).values()
    added += [{"content": token, "special": True} for token in roles.values()]
    marked = {token.content for token in backend.get_added_tokens_decoder().values()}
    for token in {token["content"]: token for token in added}.values():
        content = token["content"]
        if content in marked:
            continue
        if backend.token_to_id(content) is not None:
            add = backend.add_special_tokens if token.get("special") else backend.add_tokens
            add([tokenizers.AddedToken(**token)])
        elif content not in roles.values():
            raise UserError(
                f"{path} lacks the model's added tokens, such as {content}. Save the model with a "
                "fast tokenizer, which writes them into tokenizer.json."
            )
