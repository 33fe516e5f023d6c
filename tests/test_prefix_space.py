"""A text's first word gets the token that it has inside a sentence, and stored runs keep theirs."""

import json

import pytest
import tokenizers
import transformers
from conftest import EXAMPLE, output, smoke, variant

import train
from icap.building import save_bart
from icap.corpora import load_dataset
from icap.runs.folder import Run
from icap.tokenizer import SPECIALS, Tokenizer
from icap.tokenizer_files import BART_ROLES
from model import Bart, Config
from settings import AUTHORS_TEMPLATE, SUBJECT_FIRST


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """The flags for a small BART whose tokenizer, like the real one, has bytes and spaces."""
    folder = tmp_path_factory.mktemp("bart")
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(sorted(load_dataset(EXAMPLE).texts), 600, 1, False, SPECIALS)
    tokenizer = Tokenizer(tokenizers.Tokenizer.from_str(bpe.to_str()), BART_ROLES)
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
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "plm")
    assert theirs(answer, add_special_tokens=False)["input_ids"] == tokenizer.encode(answer)


@pytest.mark.parametrize("template, space", [(SUBJECT_FIRST, " "), (AUTHORS_TEMPLATE, "")])
def test_a_run_of_format_5_trains_its_readers_on_the_tokens_that_it_began_with(
    flags, tmp_path, monkeypatch, template, space
):
    old = smoke(tmp_path / "old", *flags, "--no-prefix-space", "--template", template)
    record = json.loads((old / "run.json").read_text()) | {"first_format": 5}
    (old / "run.json").write_text(json.dumps(record))

    methods, optimise = {}, train.optimise
    monkeypatch.setattr(
        train, "optimise", lambda t, *rest: methods.setdefault(t.name, optimise(t, *rest))
    )
    variant(old, tmp_path / "new", "--read-rows", "icap")
    plain, reader = Tokenizer.load(old / "plm"), methods["reader-icap"]
    assert plain.encode("Who") != plain.encode(" Who")
    assert reader.tokenizer.encode("Who") == plain.encode(f"{space}Who")
    assert reader.source(("Who", "is")) == plain.join(("Who", "is"))
    assert methods["icap"].tokenizer.encode("Who") == plain.encode("Who")
