"""Our transformers against `transformers`, and decoding against the plain forward pass."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from conftest import refusal, save_bart, smoke
from safetensors.torch import load_file, save_file
from torch.nn.utils.rnn import pad_sequence

from data import Cloze
from icap.devices import linear
from icap.errors import UserError
from icap.pretrained import Blueprint, load_config, model_folder, save_config
from icap.tokenizer import Tokenizer
from model import Bart, Config, Encoder, Prompts, attention_weights
from scripts.bench import twin

BART = Config("bart", 40, 32, 4, 48, layers=2, decoder_layers=2, positions=64, init_std=0.3)
SOURCES = [[0, 5, 6, 7, 8, 9, 10, 2], [0, 11, 2], [0, 12, 13, 14, 2]]
TARGETS = [[20], [21, 22, 23, 24], []]
TEXTS = ["Who is the mother of Xawery Żuławski?", "Red 2", "David Lynch is director of Eraserhead"]


def pad(rows, value=1):
    ids = pad_sequence([torch.tensor(row) for row in rows], True, value)
    return ids, pad_sequence([torch.ones(len(row), dtype=torch.long) for row in rows], True)


def assert_near(ours, theirs):
    assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()


@torch.no_grad()
def check_bart(ours, theirs, sources, targets):
    ids, mask = pad(sources)
    decoder_ids, real = pad([[2, 0, *target] for target in targets])
    logits = theirs(ids, mask, decoder_input_ids=decoder_ids).logits
    assert_near(ours(sources, targets, Prompts()), logits[:, 1:][real[:, 1:].bool()])
    theirs.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=2, eos_token_id=2, pad_token_id=1
    )
    output = theirs.generate(
        ids, attention_mask=mask, decoder_input_ids=decoder_ids[:, :2], max_new_tokens=14
    )
    expected = [row[: (row + [2]).index(2)] for row in output[:, 2:].tolist()]
    assert any(expected)
    assert ours.generate(sources, Prompts(), 14) == expected


@torch.no_grad()
def check_encoder(ours, theirs, rows, padding):
    """With real tokens as the slots, `transformers` numbers the positions by itself."""
    slots = [30, 31, 32]
    ids, mask = pad([row[:1] + slots + row[1:] for row in rows], padding)
    states = ours(rows, ours.tokens.weight[slots].expand(len(rows), -1, -1))
    assert_near(states, theirs(ids, mask).last_hidden_state[:, :4])


def load(name, role):
    return Blueprint(str(name), load_config(model_folder(str(name)), role), None).build()


def load_bart(name):
    return load(name, "plm")


def tokenizer_of(name):
    return Tokenizer.load(model_folder(name))


def test_a_saved_bart_loads_in_transformers_and_computes_the_same(tmp_path):
    ours = Bart(BART).eval()
    ours.logit_bias.normal_()
    save_bart(ours, tmp_path)
    theirs = transformers.BartForConditionalGeneration.from_pretrained(tmp_path)
    check_bart(ours, theirs, SOURCES, TARGETS)
    check_bart(load_bart(tmp_path), theirs, SOURCES, TARGETS)


@pytest.mark.parametrize("kind, padding", [("roberta", 1), ("bert", 0)])
def test_encoders_count_positions_as_transformers_does(kind, padding):
    ours = Encoder(replace(BART, kind=kind, token_types=2)).eval()
    check_encoder(ours, twin(ours), [[3, *row[1:]] for row in SOURCES], padding)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name", ["facebook/bart-base", pytest.param("facebook/bart-large-cnn", marks=pytest.mark.full)]
)
def test_pretrained_bart_equals_transformers(name):
    tokenizer = tokenizer_of(name)
    theirs = transformers.BartForConditionalGeneration.from_pretrained(name)
    sources, targets = [tokenizer.join((t,)) for t in TEXTS], [tokenizer.encode(t) for t in TEXTS]
    check_bart(load_bart(name), theirs, sources, targets[::-1])


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name",
    [
        "FacebookAI/roberta-base",
        "distilbert/distilroberta-base",
        "google/bert_uncased_L-2_H-128_A-2",
        "google-bert/bert-base-uncased",
    ],
)
def test_pretrained_encoders_and_their_tokenizers_equal_transformers(name):
    ours = load(name, "prompter")
    tokenizer, reference = tokenizer_of(name), transformers.AutoTokenizer.from_pretrained(name)
    rows = [tokenizer.join((text, "a fact")) for text in TEXTS]
    assert rows == [reference(text, "a fact").input_ids for text in TEXTS]
    check_encoder(ours, transformers.AutoModel.from_pretrained(name), rows, reference.pad_token_id)


@pytest.mark.pretrained
def test_mask_takes_the_space_before_it():
    tokenizer = tokenizer_of("facebook/bart-base")
    ids = tokenizer.join((Cloze("Paris is ", " of France"),))
    pieces = [tokenizer.backend.id_to_token(token) for token in ids]
    assert pieces == ["<s>", "Paris", "Ġis", "<mask>", "Ġof", "ĠFrance", "</s>"]


ODD = [
    "a </s> b<mask> <s><pad>",
    "Ann 's , dog . ( x ) ? once",
    "北京 is 首都 of भारत",
    "[SEP] 3.10",
]


@pytest.mark.parametrize(
    "name", ["words", pytest.param("facebook/bart-base", marks=pytest.mark.pretrained)]
)
def test_typed_special_tokens_stay_text_and_decoding_changes_nothing(name, tmp_path):
    (Tokenizer.from_words(ODD) if name == "words" else tokenizer_of(name)).save(tmp_path)
    tokenizer = Tokenizer.load(tmp_path)
    for text in ODD:
        assert not {0, 1, 2, 3, tokenizer.mask} & set(tokenizer.encode(text))
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_bert_with_only_vocab_txt_has_its_own_separator(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nred\n##s\n")
    assert Tokenizer.load(tmp_path).join(("Reds", "[SEP]")) == [2, 5, 6, 3, 1, 1, 1, 3]


@pytest.mark.parametrize(
    "text", ["ผู้กำกับของหนัง", "とうきょうのしゅと", "ភ្នំពេញជារាជធានី", "北京是首都"]
)
def test_a_script_without_spaces_is_not_one_token_a_sentence(text):
    tokenizer = Tokenizer.from_words([text])
    assert len(tokenizer.encode(text)) == 1 + len(text)  # A space comes first.
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.pretrained
def test_vocab_json_with_merges_txt_is_the_same_tokenizer(tmp_path):
    theirs = json.loads((model_folder("facebook/bart-base") / "tokenizer.json").read_bytes())[
        "model"
    ]
    (tmp_path / "vocab.json").write_text(json.dumps(theirs["vocab"]))
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in theirs["merges"]]
    (tmp_path / "merges.txt").write_text("\n".join(["#version: 0.2", *merges]), encoding="utf-8")
    ours, whole = Tokenizer.load(tmp_path), tokenizer_of("facebook/bart-base")
    assert ours.join((*TEXTS, *ODD, Cloze("a", ""))) == whole.join((*TEXTS, *ODD, Cloze("a", "")))


@pytest.mark.parametrize("kind", ["Bart", "Roberta"])
@pytest.mark.parametrize("head", ["SequenceClassification", "QuestionAnswering"])
def test_sharded_weights_with_a_tasks_head_load(tmp_path, kind, head):
    config = BART if kind == "Bart" else replace(BART, kind="roberta")
    save_config(config, tmp_path)
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    theirs = getattr(transformers, f"{kind}For{head}")(theirs)
    theirs.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    ours = load(tmp_path, "plm" if kind == "Bart" else "prompter")
    assert torch.equal(ours.tokens.weight, theirs.get_input_embeddings().weight)


def random_prompts(kind, rows):
    if kind == "prefix":  # as long as the second source, which hides a mix-up of the two
        return Prompts(None, None, *torch.randn(3, 2, 2, 3, 32))
    return Prompts(torch.randn(rows, 3, 32), torch.randn(rows, 2, 32)) if kind else Prompts()


@pytest.mark.parametrize("kind", [None, "prompts", "prefix"])
def test_cached_batched_decoding_equals_uncached_decoding_of_each_row_alone(kind):
    model = Bart(BART).eval()
    sources = SOURCES + [[0, *torch.randint(3, 40, (n,)).tolist(), 2] for n in range(1, 10)]
    prompts = random_prompts(kind, len(sources))

    def alone(i):
        own = prompts
        if kind == "prompts":
            own = Prompts(prompts.encoder[i : i + 1], prompts.decoder[i : i + 1])
        output = []
        while len(output) < 9 and (token := model([sources[i]], [output], own)[-1].argmax()) != 2:
            output.append(token.item())
        return output

    for _ in range(40):  # favour </s> until rows end at different steps
        model.logit_bias[0, 2] += 0.2
        if len(set(map(len, outputs := model.generate(sources, prompts, 9)))) > 2:
            break
    assert len(set(map(len, outputs))) > 2
    assert outputs == [alone(i) for i in range(len(sources))]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("trained", [1, 2, 3])  # the input; and the weight; and the bias
def test_the_kernel_for_few_rows_changes_no_value_and_no_gradient(trained):
    inputs = [torch.randn(shape) for shape in ((3, 64), (900, 64), (900,))]
    leaves, upstream = [tensor.requires_grad_() for tensor in inputs[:trained]], torch.randn(3, 900)
    ours, plain = linear(*inputs), torch.nn.functional.linear(*inputs)
    assert (type(ours.grad_fn) is type(plain.grad_fn)) == inputs[1].requires_grad
    found, expected = ((y, *torch.autograd.grad(y, leaves, upstream)) for y in (ours, plain))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("shape", [(3, 1, 1, 7), (5, 7)])  # padding; and a causal mask
def test_the_fused_kernel_is_the_attention_formula(shape):
    leaves = [torch.randn(3, 2, length, 16, requires_grad=True) for length in (5, 7, 7)]
    visible, upstream = torch.rand(shape) < 0.6, torch.randn(3, 2, 5, 16)
    visible[..., 0] = True
    fused = torch.nn.functional.scaled_dot_product_attention(*leaves, visible, 0.0)
    formula = attention_weights(*leaves[:2], visible) @ leaves[2]
    each = [(mixed, *torch.autograd.grad(mixed, leaves, upstream)) for mixed in (fused, formula)]
    torch.testing.assert_close(*each)


def test_a_model_computes_the_same_with_the_formula(monkeypatch):
    model = Bart(BART).eval()
    fused = model(SOURCES, TARGETS, Prompts())
    monkeypatch.setattr("model.fused_is_faster", lambda _: False)
    assert_near(model(SOURCES, TARGETS, Prompts()), fused)


def test_decoding_stops_at_the_last_position():
    model = Bart(BART).eval()
    model.logit_bias[0, 7] = 100
    assert model.generate(SOURCES[:1], Prompts(), 1000) == [[7] * 62]


@pytest.fixture
def saved(tmp_path):
    save_bart(Bart(BART), tmp_path)
    return load_file(tmp_path / "model.safetensors"), tmp_path


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("table", ["shared.weight", "model.decoder.embed_tokens.weight"])
def test_the_embedding_table_may_have_either_name_and_the_bias_may_be_absent(saved, table):
    tensors, folder = saved
    tensors[table] = tensors.pop("model.shared.weight").clone()
    del tensors["final_logits_bias"]
    save_file(tensors, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")
    model = load_bart(folder)
    assert torch.equal(model.tokens.weight, tensors[table]) and not model.logit_bias.any()


def test_an_fp16_bin_file_like_bart_larges_is_upcast(saved):
    tensors, folder = saved
    half = {key.removeprefix("model."): tensor.half() for key, tensor in tensors.items()}
    half |= {f"{side}.version": torch.ones(1) for side in ("encoder", "decoder")}
    half |= {
        f"{side}.embed_tokens.weight": half["shared.weight"] for side in ("encoder", "decoder")
    }
    (folder / "model.safetensors").unlink()
    torch.save(half, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    weight = load_bart(folder).decoder.layers[1].up.weight
    assert weight.dtype == torch.float32
    assert torch.equal(weight, half["decoder.layers.1.fc1.weight"].float())


def test_old_bert_files_say_gamma_and_beta(tmp_path):
    config = replace(BART, kind="bert")
    tensors = {key: torch.randn_like(t) for key, t in twin(Encoder(config)).state_dict().items()}
    old = {
        "bert." + key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for key, tensor in tensors.items()
    }
    save_config(config, tmp_path)
    save_file(old, tmp_path / "model.safetensors")
    model = load(tmp_path, "prompter")
    assert torch.equal(model.encoder.norm.bias, tensors["embeddings.LayerNorm.bias"])


@pytest.mark.parametrize(
    "key, value, cause",
    [
        ("model.encoder.layers.0.fc1.bias", None, "Missing key.*up.bias"),
        ("model.encoder.layers.0.fc1.bias", torch.zeros(1), "size mismatch"),
        ("model.encoder.layer_norm.bias", torch.zeros(32), "Unexpected key.*layer_norm.bias"),
        ("lm_head.weight", torch.zeros(40, 32), "untied"),
    ],
)
def test_a_weight_that_does_not_fit_is_an_error(saved, key, value, cause):
    tensors, folder = saved
    changed = {k: t.clone() for k, t in (tensors | {key: value}).items() if t is not None}
    save_file(changed, folder / "model.safetensors")
    with pytest.raises(UserError, match=cause):
        load_bart(folder)


def test_a_truncated_weights_file_is_an_error(saved):
    path = saved[1] / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="cut short"):
        load_bart(saved[1])


def test_loading_runs_no_code(saved):
    folder = saved[1]

    class Toucher:
        def __reduce__(self):
            return (folder / "ran").touch, ()

    (folder / "model.safetensors").unlink()
    torch.save({"shared.weight": Toucher()}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="more than tensors"):
        load_bart(folder)
    assert not (folder / "ran").exists()


def test_generation_fields_of_a_config_are_ignored(saved):
    change_config(
        saved[1], no_repeat_ngram_size=3, num_beams=4, max_length=3, forced_bos_token_id=0
    )
    model = load_bart(saved[1])
    model.logit_bias[0, 7] = 100
    assert model.generate(SOURCES[:1], Prompts(), 8) == [[7] * 8]


@pytest.mark.parametrize(
    "change, cause",
    [({"scale_embedding": True}, "only False"), ({"model_type": "t5"}, "a t5 model")],
)
def test_another_architecture_is_refused(saved, change, cause):
    change_config(saved[1], **change)
    with pytest.raises(UserError, match=cause):
        load_bart(saved[1])


def test_a_model_that_is_neither_a_folder_nor_a_name_is_refused(tmp_path):
    assert "is not a folder" in refusal(smoke, tmp_path, "--plm", "./no/such/folder")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_bin_file_that_is_cut_anywhere_gets_a_message(saved, zipped):
    tensors, folder = saved
    (folder / "model.safetensors").unlink()
    torch.save(tensors, path := folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    whole = path.read_bytes()
    for length in [*range(0, 300, 7), *range(300, len(whole), 9001)]:
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match="cut short"):
            load_bart(folder)


def test_added_tokens_that_would_change_the_ids_are_refused(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nred\n")
    (tmp_path / "added_tokens.json").write_text('{"[MASK]": 4}')
    assert Tokenizer.load(tmp_path).size == 6
    (tmp_path / "added_tokens.json").write_text('{"covid": 6}')
    with pytest.raises(UserError, match="such as covid"):
        Tokenizer.load(tmp_path)


def test_moving_the_encoders_prompts_leaves_the_decoder_and_the_prompter_alone(monkeypatch):
    model, encoder = Bart(BART).eval(), Encoder(replace(BART, kind="roberta")).eval()
    words = model.tokens.weight[[30, 31]].expand(3, -1, -1)
    appended = [[*source[:-1], 30, 31, source[-1]] for source in SOURCES]
    expected = model(appended, TARGETS, Prompts(None, words)), encoder(SOURCES, words)
    monkeypatch.setattr("model.ENCODER_PROMPTS_AT", -1)
    found = model(SOURCES, TARGETS, Prompts(words, words)), encoder(SOURCES, words)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("kind", ["tokenizer.json", "vocab.json", "vocab.txt"])
def test_a_tokenizers_files_may_have_a_bom_and_windows_line_ends(tmp_path, kind):
    words = {word: i for i, word in enumerate(["<s>", "</s>", "<mask>", "a", "b", "ab"])}
    files = {
        "tokenizer.json": {kind: Tokenizer.from_words(["ab"]).backend.to_str()},
        "vocab.json": {kind: json.dumps(words), "merges.txt": "#version: 0.2\na b\n\n"},
        "vocab.txt": {kind: "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nab\n"},
    }
    for name, content in files[kind].items():
        (tmp_path / name).write_text(content, "utf-8-sig", newline="\r\n")
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.encode("ab") == [5] and tokenizer.backend.id_to_token(0) in ("<s>", "[PAD]")


@pytest.mark.parametrize("name", ["Amber Tern", "(500) Days", "O'Reed", "北京", "1.5"])
@pytest.mark.parametrize("marks", ["[]", '""', "“”", "()", "**", "「」", "/:"])
def test_a_word_has_the_same_token_wherever_it_stands(name, marks):
    tokenizer = Tokenizer.from_words([f"Who is {marks[0]}Bo{marks[1]}?", f"x is {name}"])
    marked = f"Who is {marks[0]}{name}{marks[1]}?"
    assert tokenizer.unknown_words(marked) == tokenizer.unknown_words(f"{name} is Bo") == []
    assert {*tokenizer.encode(name)} <= {*tokenizer.encode(marked)}
