"""The search for a fact: it is greedy with one beam, exhaustive with many, and never repeats."""

import json
import shutil
from dataclasses import replace
from itertools import product

import pytest
import torch
from conftest import EXAMPLE, ROOT, output, parse_flags, refusal, smoke, variant

import evaluate
from icap.errors import UserError
from icap.rows import Scope
from icap.runs import Run
from icap.search import Trie, beam_search
from model import Bart, Config, Prompts
from prompter import ICap, Method, next_facts, recall, recall_at_once
from scripts import lookup

SOURCES = [[0, 4, 2], [0, 3, 5, 5, 1, 2], [0, 5, 1, 2], [0, 1, 1, 4, 2]]
EOS = 2


@pytest.fixture
def plm():
    """It has six tokens, so that every short text can be tried."""
    config = Config("bart", 6, 16, 2, 24, layers=1, decoder_layers=2, positions=16, init_std=0.3)
    return Bart(config).eval()


@pytest.fixture(params=["none", "vectors", "prefixes"])
def prompts(request):
    if request.param == "vectors":
        return Prompts(torch.randn(4, 3, 16), torch.randn(4, 2, 16))
    if request.param == "prefixes":
        return Prompts(None, None, *(torch.randn(layers, 2, 3, 16) for layers in (1, 2, 2)))
    return Prompts()


def repeated(prompts, i, count=1):
    """The prompts of source i, for a batch of `count` copies of it."""
    sides = {"encoder": prompts.encoder, "decoder": prompts.decoder}
    own = {side: p[i].expand(count, -1, -1) for side, p in sides.items() if p is not None}
    return replace(prompts, **own)


def ranked(plm, prompts, i, texts, limit):
    """Sort texts by their probability under the uncached model. A text at the limit has no end."""
    logits = plm([SOURCES[i]] * len(texts), texts, repeated(prompts, i, len(texts)))
    scores = []
    for text, own in zip(texts, logits.split([len(t) + 1 for t in texts]), strict=True):
        tokens = [*text, EOS][:limit]
        scores.append(own.log_softmax(1)[range(len(tokens)), tokens].sum().item())
    return [text for _, text in sorted(zip(scores, texts, strict=True), reverse=True)]


def every_text(limit):
    return [list(t) for n in range(limit + 1) for t in product([0, 1, 3, 4, 5], repeat=n)]


@pytest.mark.parametrize("limit", [1, 5, 1000])
def test_one_beam_is_greedy(plm, prompts, limit):
    assert beam_search(plm, SOURCES, prompts, limit, 1) == plm.generate(SOURCES, prompts, limit)


@pytest.mark.parametrize("said", [0, 1, 7])
def test_a_wide_beam_finds_the_likeliest_text_that_has_not_been_said(plm, prompts, said):
    plm.logit_bias[0, EOS] = -6  # Otherwise the shortest texts win.
    orders = [ranked(plm, prompts, i, every_text(3), 3) for i in range(4)]
    found = beam_search(plm, SOURCES, prompts, 3, 200, lambda i, t: t not in orders[i][:said])
    assert found == [order[said] for order in orders]
    assert max(map(len, found)) == 3


def test_a_batch_gives_what_single_questions_give(plm, prompts):
    def is_new(i, tokens):
        return len(tokens) > 2

    found = beam_search(plm, SOURCES, prompts, 9, 3, is_new)
    alone = [beam_search(plm, [SOURCES[i]], repeated(prompts, i), 9, 3, is_new) for i in range(4)]
    assert [[tokens] for tokens in found] == alone and any(found)


def test_a_search_may_run_to_the_models_last_position(plm):
    plm.logit_bias[0, EOS] = -99
    assert {len(tokens) for tokens in beam_search(plm, SOURCES, Prompts(), 1000, 4)} == {14}


def test_held_to_a_list_it_finds_the_likeliest_entry_without_renormalising(plm, prompts):
    facts = [[3], [3, 4], [3, 4, 5, 5], [5, 1], [1, 1, 1], [4, 0, 3]]
    trie = Trie([*fact, EOS] for fact in facts)
    orders = [ranked(plm, prompts, i, facts, 9) for i in range(4)]
    for said in range(len(facts) + 1):

        def is_new(i, tokens, said=said):
            return tokens not in orders[i][:said]

        expected = [[*order, []][said] for order in orders]
        assert beam_search(plm, SOURCES, prompts, 9, 8, is_new, trie) == expected


def with_beams(parts, beams):
    return replace(parts, settings=replace(parts.settings, beams=beams))


def test_a_search_says_no_fact_twice_where_greedy_decoding_does(parts, world):
    parts.plm.logit_bias[0, 9] = 30  # This one token is all that it wants to say.
    questions = [example.question for example in world.splits["test"]]
    for beams, different in [(1, 1), (4, 3)]:
        chains = recall(ICap(with_beams(parts, beams)).eval(), questions, 3, 2)
        assert {(len(c.facts), len({*c.facts})) for c in chains} == {(3, different)}


def test_a_chain_ends_when_the_beams_hold_nothing_new(parts, world):
    facts = list(world.clozes)[:2]
    scope = replace(Scope.of(parts, world), steps=5, taught=facts)
    (chain,) = evaluate.recall_chains(Method(with_beams(parts, 4)), ["Who"], scope, "taught")
    assert sorted(chain) == sorted(facts) and len(chain.stops) == 2


def test_an_empty_text_is_no_fact(parts):
    parts.plm.logit_bias[0, parts.tokenizer.eos] = 30
    assert next_facts(Method(parts), [("Who",)], 3) == [("", 0.0)]
    assert next_facts(Method(with_beams(parts, 4)), [("Who",)], 3)[0][0]


def test_a_single_pass_under_a_search_keeps_each_fact_once(parts, monkeypatch):
    monkeypatch.setattr(Method, "say", lambda *_: [("a; b; a", 0.0)])
    assert recall_at_once(Method(parts), ["q"], 9)[0].facts == ["a", "b", "a"]
    assert recall_at_once(Method(with_beams(parts, 2)), ["q"], 9)[0].facts == ["a", "b"]


def test_only_the_pretrained_presets_search_and_add_the_prefix_space():
    for preset, beams in {"tiny": 1, "small": 4, "pointer": 4, "paper": 1}.items():
        settings, _ = parse_flags(["--dataset", "2wiki", "--preset", preset])
        assert (settings.beams, settings.prefix_space) == (beams, beams > 1)


def test_every_method_searches_but_the_probe_and_the_readers_stay_greedy(
    finished, tmp_path, capsys
):
    methods = ["--method", "icap", "pointer", "prefix", "--read-rows", "oracle"]
    run, greedy = Run.open(smoke(tmp_path, *methods, "--beams", 3)), Run.open(finished)
    for row in ("icap", "pointer", "prefix", "unprompted"):
        chains = run.chains(row, "test", run.gold)
        assert all(len(set(chain)) == len(chain) > 0 for chain in chains)
        assert chains != greedy.chains(row, "test", run.gold)
    assert run.predictions("oracle") == greedy.predictions("oracle")
    assert run.known() == greedy.known() and "beam search" in output(capsys, tmp_path)
    assert "--beams was 3 and is now 1" in refusal(smoke, tmp_path)


def test_the_taught_rows_hold_only_taught_facts(finished):
    run = Run.open(finished)
    rows = [row for row in run.rows() if row.kind == "taught"]
    assert {"icap-taught", "pointer-taught", "unprompted-taught"} < {*rows}
    for row in rows:
        for chain in run.chains(row, "test", run.gold):
            assert chain and len(set(chain)) == len(chain) and set(chain) <= run.known().keys()


def test_plain_sentences_can_be_held_to_the_list_too(tmp_path):
    flags = ["--dataset", EXAMPLE / "sentences", "--preset", "tiny", "--read-rows", "oracle"]
    run = Run.open(smoke(tmp_path, *flags, "--only-taught", "--beams", 4))
    for chain in run.chains("icap-taught", "test", run.gold):
        assert len(chain) == run.steps and set(chain) <= run.known().keys()


def test_a_plm_with_no_list_of_facts_cannot_be_held_to_one(parts, world):
    scope = replace(Scope.of(parts, world), taught=())
    with pytest.raises(UserError, match="--only-taught needs"):
        evaluate.recall_chains(Method(parts), ["Who"], scope, "taught")


def test_asking_marks_the_facts_that_the_plm_would_not_have_said(finished, monkeypatch):
    reasoner = evaluate.load(finished, "prefix", only_taught=True)
    own, forced = list(Run.open(finished).known())[:2]
    say = {1: own, 2: forced}

    def scripted(contexts, limit, search=None):
        return [(say.get(len(c), "") if search else own, 0.0) for c in contexts]

    monkeypatch.setattr(reasoner.method, "say", scripted)
    reply = reasoner.ask("Who")
    assert reply.facts == [own, forced] and [s["forced"] for s in reply.steps] == [False, True]
    assert reply.doubts == ["Fact 2 was not the PLM's own choice."]
    assert f"{forced}  (not the PLM's own choice)" in str(reply)


@pytest.mark.parametrize("name", "1234567")
def test_a_stored_run_of_any_format_can_be_held_to_its_facts(name, tmp_path, capsys):
    folder = shutil.copytree(ROOT / "tests/formats" / name, tmp_path / "old")
    old = Run.open(folder)
    asked = output(capsys, folder, "--ask", old.gold[0].question, "--only-taught", "--json")
    assert json.loads(asked)["recalled"][0] in old.known()
    if name == "1":  # It does not say where its data is, and --from needs that.
        return
    flags = ["--stage", "recall", "--only-taught", "--beams", 2]
    new = Run.open(variant(folder, tmp_path / "new", *flags))
    assert {*new.chains("icap-taught", "test", new.gold)[0]} <= old.known().keys()
    assert new.fingerprint("icap") == old.fingerprint("icap")


def test_a_stored_row_of_re_asking_is_scored_but_not_asked(capsys):
    folder = ROOT / "tests/formats/3"
    assert "| icap-reask " in output(capsys, folder)
    assert "kind reask" in refusal(evaluate.main, [str(folder), "--ask=a", "--row=icap-reask"])


def test_the_look_up_follows_a_chain_by_its_words():
    facts = ["Bo wrote Dune", "Cy painted Owls", "Bo hails from Rome", "Cy hails from Oslo"]
    chains = lookup.look_up(["Who wrote Dune?", "Who painted Owls?"], facts, 2)
    assert chains == [[facts[0], facts[2]], [facts[1], facts[3]]]
    assert sorted(lookup.look_up(["?"], facts, 9)[0]) == sorted(facts)


def test_the_look_up_prints_predictions_that_can_be_scored(tmp_path, capsys):
    lookup.main(["--dataset", str(EXAMPLE)])
    (tmp_path / "p.jsonl").write_text(capsys.readouterr().out)
    scores = output(capsys, "--predictions", tmp_path / "p.jsonl", "--dataset", EXAMPLE, "--json")
    assert json.loads(scores)["exact"] > 0


def test_the_look_up_counts_a_word_once_however_often_it_has_been_said():
    facts = ["Dune sand", "Bo hails from Rome", "Cy paints owls"]
    assert lookup.look_up(["Dune Dune Dune Dune hails Rome"], facts, 1) == [[facts[1]]]


def test_the_look_up_finds_words_in_a_script_without_spaces():
    facts = ["雾港的船长是老周", "星岛的船长是阿梅", "老周的故乡是南湾"]
    assert lookup.look_up(["谁是星岛的船长？", "雾港的船长是谁"], facts, 1) == [
        [facts[1]],
        [facts[0]],
    ]
