"""Fetching a model from a pretend hub, and a checkpoint's options."""

import json
import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import huggingface_hub
import pytest
import transformers
from conftest import smoke

from icap.errors import UserError
from icap.pretrained import load_config, model_folder
from icap.runs import Run
from icap.tokenizer import Tokenizer

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] Bär Bar bär bar 中 文 ##文".split()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub whose commits are folders. It fills the cache as the real one does."""
    hub = SimpleNamespace(root=tmp_path / "hub", head="aaa", calls=0)
    cache = tmp_path / "cache" / "models--some--model"

    def download(repository, revision=None, allow_patterns=()):
        hub.calls += 1
        commit = hub.head if revision in (None, "main", "v1.0") else revision
        if not (hub.root / commit).exists():
            raise OSError(f"Revision Not Found: {revision}")
        for folder in (cache / "snapshots" / commit, cache / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        if not revision:
            (cache / "refs" / "main").write_text(commit)
        for path in (hub.root / commit).iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, cache / "snapshots" / commit)
        return str(cache / "snapshots" / commit)

    hub.download = lambda file: download("some/model", allow_patterns=["config.json", file])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr("icap.pretrained.snapshot_download", download)
    return hub


def bert_files(folder, **options):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(WORDS), "utf-8")
    (folder / "config.json").write_text('{"model_type": "bert"}')
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    return folder


def test_a_cached_vocabulary_does_not_keep_its_options_from_being_fetched(hub):
    bert_files(hub.root / "aaa", do_lower_case=False)
    hub.download("vocab.txt")
    assert Tokenizer.load(model_folder("some/model")).encode("Bar") == [WORDS.index("Bar")]


def test_a_cached_model_never_asks_the_hub_and_only_one_kind_of_weights_is_fetched(hub, finished):
    (shutil.copytree(finished / "plm", hub.root / "aaa") / "pytorch_model.bin").touch()
    assert model_folder("some/model") == model_folder("some/model") and hub.calls == 1
    assert not list(model_folder("some/model").glob("*.bin"))


def test_all_of_a_models_files_come_from_the_commit_that_the_run_records(hub, finished, tmp_path):
    shutil.copytree(finished / "plm", hub.root / "aaa")
    hub.download("config.json")
    hub.head = "bbb"  # This commit has other weights, and the cache has only the older config.
    shutil.copytree(finished / "plm", hub.root / "bbb")
    (hub.root / "bbb" / "model.safetensors").write_text("other weights")
    flags = ["--plm", "some/model", "--no-enhance", "--read-rows", "oracle"]
    run = Run.open(smoke(tmp_path / "run", *flags, "--stage", "enhance"))
    assert run.revisions == {"some/model": "some/model@aaa"}
    assert run.fingerprint("enhance") == Run.open(finished).fingerprint("enhance")
    hub.download("config.json")  # Another program moves the cache on.
    assert "oracle" in Run.open(smoke(run.path, *flags)).trained


@pytest.mark.parametrize(
    "options",
    [
        {"do_lower_case": True},
        {"do_lower_case": False},
        {"do_lower_case": True, "strip_accents": False},
        {"do_lower_case": False, "strip_accents": True},
        {"do_lower_case": True, "tokenize_chinese_chars": False},
        {"do_lower_case": True, "cls_token": "bar", "unk_token": "文"},
    ],
)
def test_a_tokenizers_options_give_the_ids_of_transformers(tmp_path, options):
    folder, text = bert_files(tmp_path, **options), "Bär Bar 中文 unheard"
    expected = transformers.AutoTokenizer.from_pretrained(folder)(text)["input_ids"]
    assert Tokenizer.load(folder).join((text,)) == expected


@pytest.mark.parametrize(
    "options, cause",
    [
        ({}, "capital letters"),
        ({"do_lower_case": True, "never_split": ["Bar"]}, "never_split"),
        ({"do_lower_case": True, "tokenizer_class": "BertJapaneseTokenizer"}, "tokenizer_class"),
    ],
)
def test_a_tokenizers_option_that_we_lack_is_refused(tmp_path, options, cause):
    with pytest.raises(UserError, match=cause):
        Tokenizer.load(bert_files(tmp_path, **options))


def test_an_added_cls_token_does_not_make_a_bart_pass_for_bert(tmp_path):
    tokenizer = Tokenizer.from_words(["a b"])
    tokenizer.backend.add_special_tokens(["[CLS]"])
    (tmp_path / "tokenizer.json").write_text(tokenizer.backend.to_str(), "utf-8")
    assert Tokenizer.load(tmp_path).join(("a", "b")) == tokenizer.join(("a", "b"))


@pytest.mark.parametrize(
    "role, key, value",
    [
        ("prompter", "pad_token_id", 0),
        ("prompter", "is_decoder", True),
        ("prompter", "add_cross_attention", True),
        ("prompter", "pruned_heads", {"0": [1]}),
        ("plm", "tie_word_embeddings", False),
        ("plm", "decoder_start_token_id", 0),
    ],
)
def test_a_models_option_that_would_change_its_states_is_refused(copied, role, key, value):
    path = copied / role / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    with pytest.raises(UserError, match=key):
        load_config(copied / role, role)


@pytest.mark.parametrize("revision", ["main", "v1.0", "aaa"])
def test_a_branch_or_a_tag_is_resolved_and_a_wrong_one_named(hub, revision):
    bert_files(hub.root / "aaa")
    assert model_folder(f"some/model@{revision}").name == "aaa"
    with pytest.raises(UserError, match="Revision Not Found: nothing"):
        model_folder("some/model@nothing")
