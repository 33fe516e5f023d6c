"""A text's first word gets the token that it has inside a sentence."""

import json

import pytest
import tokenizers
import transformers
from conftest import EXAMPLE, output, save_bart, smoke

from icap.corpora import load_dataset
from icap.runs import Run
from icap.tokenizer import SPECIALS, Tokenizer
from model import Bart, Config


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """The flags for a small BART whose tokenizer, like the real one, has bytes and spaces."""
    folder = tmp_path_factory.mktemp("bart")
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(sorted(load_dataset(EXAMPLE).texts), 600, 1, False, SPECIALS)
    tokenizer = Tokenizer(tokenizers.Tokenizer.from_str(bpe.to_str()), {})
    tokenizer.save(folder)
    save_bart(Bart(Config.scratch("bart", tokenizer.size, 16, 2, 1)), folder)
    return ["--dataset", EXAMPLE, "--plm", folder, "--prompter", "scratch", "--dtype", "float32"]


@pytest.mark.parametrize("preset, same", [("small", True), ("paper", False)])
def test_a_first_word_is_spelt_as_in_a_sentence_except_under_paper(
    flags, tmp_path, capsys, preset, same
):
    run = Run.open(smoke(tmp_path, *flags, "--preset", preset, "--read-rows", "oracle"))
    tokenizer, answer = run.load("oracle").tokenizer, run.gold[0].answer
    inside = tokenizer.encode(f"is {answer}")[len(tokenizer.encode("is")) :]
    assert (tokenizer.encode(answer) == inside) == same
    assert tokenizer.decode(tokenizer.encode(answer)) == answer
    assert ("prefix space" in output(capsys, tmp_path)) == same
    options = json.loads((tmp_path / "plm/tokenizer_config.json").read_bytes())
    assert options["add_prefix_space"] == same  # `transformers` 4 goes by this alone.
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "plm")
    assert theirs(answer, add_special_tokens=False)["input_ids"] == tokenizer.encode(answer)
