"""What a student can do to the prompts, and ideas that should take one edit."""

import random
from dataclasses import replace

import pytest
import torch
from conftest import output, printed, refusal, results, rows_of, smoke, variant

import evaluate
from data import Template, step_pairs
from icap import attention
from icap.checkpoints import read_log
from icap.errors import UserError
from icap.rows import Scope
from icap.runs import Run
from icap.search import beam_search
from icap.tools import probe
from model import Bart, Prompts
from prompter import METHODS, ICap, Method, PrefixTuning

CONTEXTS = [("Who is the father",), ("Where was the spouse born", "a; a"), ("Who",)]


def test_say_takes_the_prompts_that_it_is_given(parts):
    method, plain = ICap(parts).eval(), Method(parts)
    torch.nn.init.normal_(method.projection.weight)
    one, _ = method.prompt(CONTEXTS[:1])
    assert plain.say(CONTEXTS[:1], 6, prompts=one)[0][0] == method.say(CONTEXTS[:1], 6)[0][0]
    for_each, _ = method.prompt(CONTEXTS[:1] * 3)
    said = plain.say(CONTEXTS, 6, prompts=for_each)
    assert said == plain.say(CONTEXTS, 6, prompts=one) != plain.say(CONTEXTS, 6)
    assert [fact for fact, _ in method.say(CONTEXTS, 6, prompts=Prompts())] == [
        fact for fact, _ in plain.say(CONTEXTS, 6)
    ]


def test_each_sequence_may_have_a_prefix_of_its_own(parts):
    plm, sources = parts.plm, [parts.tokenizer.join(context) for context in CONTEXTS]
    prefixes = torch.randn(3, 3, 2, 2, 4, 32)  # for three blocks, [B, layers, 2, L, D]
    each = [([sources[i]], Prompts(None, None, *prefixes[:, i])) for i in range(3)]
    together = Prompts(None, None, *prefixes)
    alone = torch.cat([plm(source, [[5, 6]], prompts) for source, prompts in each])
    torch.testing.assert_close(plm(sources, [[5, 6]] * 3, together), alone, rtol=1e-3, atol=1e-4)
    for decode in (plm.generate, lambda *args: beam_search(plm, *args, width=3)):
        assert decode(sources, together, 5) == [decode(*one, 5)[0] for one in each]


class Copier(Method):
    """Its prompt is the number of the gold fact. Its PLM copies that fact's relation."""

    def __init__(self, parts, gold):
        super().__init__(parts)
        self.triples = [t for e in gold for t in e.triples]
        contexts = [(e.question, *e.facts[:j]) for e in gold for j in range(len(e.facts))]
        self.numbers = {context: number for number, context in enumerate(contexts)}

    def prompt(self, contexts):
        numbers = [self.numbers.get(context, 0) for context in contexts]
        return Prompts(torch.tensor(numbers).float()[:, None, None]), None

    def say(self, contexts, limit):
        numbers = self.prompt(contexts)[0].encoder.flatten().expand(len(contexts)).tolist()
        said = []
        for context, number in zip(contexts, numbers, strict=True):
            own = self.triples[self.numbers.get(context, 0)]
            relation = self.triples[int(number)].relation if number.is_integer() else "none"
            is_blind = len(self.source(context)) == 2
            said.append(("" if is_blind else Template().text(own._replace(relation=relation)), 0))
        return said


def test_a_probe_finds_what_the_prompts_carry(finished, monkeypatch, capsys):
    run = Run.open(finished)
    method = Copier(run.parts(), run.gold)
    monkeypatch.setattr(Run, "load", lambda *_: method)
    found = printed(capsys, finished, "--probe")
    assert (found["own"]["exact"], found["no_context"]["exact"]) == (100, 0)
    assert max(found["swapped"]["exact"], found["mean"]["exact"]) < 70
    assert found["transplant"] == {"n": len(method.triples), "relation": 100, "subject": 0}
    mean = probe.mean_prompt(method, list(method.numbers))
    assert mean.encoder.item() == (len(method.triples) - 1) / 2


def test_prompts_of_varying_length_are_not_probed(finished):
    run = Run.open(finished)
    method = run.load("unprompted")
    method.prompt = lambda contexts: (Prompts(torch.zeros(1, 1 + len(contexts[0]), 16)), None)
    with pytest.raises(UserError, match="fixed length"):
        probe.variants(method, step_pairs(run.gold))


def test_a_static_prompt_is_its_own_mean(parts):
    method = PrefixTuning(parts)
    assert probe.mean_prompt(method, CONTEXTS).cross_prefix.equal(method.cross)


@pytest.mark.parametrize("row", ["icap", "icap-stopper", "prefix", "prompt-single", "icap-taught"])
def test_a_probes_own_scores_are_those_of_the_run(finished, capsys, row):
    found = printed(capsys, finished, "--probe", "--row", row, "--by-hops")
    assert found["own"].items() <= rows_of(finished)[row].items() and found["own"]["n"] == 7
    assert found["by_hops"].keys() == {"own", "mean", "swapped", "no_context"} < found.keys()
    assert found["transplant"]["n"] > 0


def test_a_probe_is_printed_unless_there_are_no_prompts(finished, capsys):
    assert "| the mean prompt" in output(capsys, finished, "--probe")
    for row in ("pointer", "finetune", "unprompted"):
        assert "no prompt vectors" in refusal(output, capsys, finished, "--probe", "--row", row)


def test_a_nearest_word_is_shown_only_if_chance_would_not_give_it(parts):
    plm = Bart(replace(parts.plm.config, width=96))
    method, word = Method(replace(parts, plm=plm)), parts.tokenizer.encode("father")
    vectors = torch.randn(1, 40, 96)
    method.prompt = lambda contexts: (Prompts(vectors), None)
    assert attention.beyond_chance(method, attention.nearest_words(method, ("q",))) == {}
    vectors[0, 7] = plm.tokens.weight[word]
    assert list(attention.beyond_chance(method, attention.nearest_words(method, ("q",)))) == [
        "father"
    ]


def test_an_auxiliary_loss_is_trained_on_and_logged_but_picks_no_epoch(
    tmp_path, monkeypatch, capsys
):
    class Penalised(ICap):
        options = {"pull": 0.0}

        def auxiliary_losses(self, pairs, prompts, logits):
            return {"size": 0.5 * len(pairs) + self.option("pull") * prompts.encoder.sum()}

    flags = ["--stage", "enhance", "prompt", "recall", "--read-rows", "oracle", "--micro-batch", 4]
    plain = read_log(smoke(tmp_path / "plain", *flags))[-1]
    monkeypatch.setitem(METHODS, "icap", Penalised)
    constant = read_log(smoke(tmp_path / "constant", *flags))[-1]
    assert constant["size_loss"] == pytest.approx(0.5) and constant["stopper_loss"] > 0
    assert constant["loss"] == pytest.approx(plain["loss"] + 0.5)
    assert constant["valid_loss"] == plain["valid_loss"]
    pulled = smoke(tmp_path / "pulled", *flags, "--pull", -9)
    assert read_log(pulled)[-1]["valid_loss"] != plain["valid_loss"]
    output(capsys, pulled, "--report", tmp_path / "page.html")
    assert "icap: size_loss" in (tmp_path / "page.html").read_text("utf-8")


@pytest.fixture
def sampling(monkeypatch):
    def logits(plm, states, usual=Bart.logits):
        scores = usual(plm, states)
        return (
            scores
            if torch.is_grad_enabled()
            else scores + torch.randn_like(scores) * random.random()
        )

    monkeypatch.setattr(Bart, "logits", logits)


def test_sampling_is_seeded_and_its_seeds_are_averaged(finished, tmp_path, capsys, sampling):
    flags = ["--method", "icap", "--stage", "recall", "--read-rows", "oracle", "--train-seed"]
    runs = [variant(finished, tmp_path / str(i), *flags, seed) for i, seed in enumerate([1, 1, 2])]
    first, again, other = (Run.open(run).predictions("icap") for run in runs)
    assert first == again != other
    assert printed(capsys, runs[0], runs[2])["trainings"]["icap"] == 2
    assert output(capsys, runs[0], "--ask", "Who") == output(capsys, runs[0], "--ask", "Who")


def test_recall_leaves_the_callers_random_numbers_alone(parts, sampling):
    def draws(recalls):
        random.seed(5)
        torch.manual_seed(5)
        if recalls:
            evaluate.recall_chains(Method(parts), ["Who"], Scope(replace(parts, limit=3), 1))
        return random.random(), torch.rand(1)

    assert draws(True) == draws(False)


def test_a_method_can_be_asked_and_probed_before_it_has_recalled(finished, tmp_path, capsys):
    run = smoke(tmp_path, "--stage", "enhance", "prompt")
    assert not results(Run.open(run))["rows"]
    stored = Run.open(finished).predictions("icap-stopper")[0]
    assert evaluate.load(run).ask(stored["question"]).facts == stored["recalled"]
    assert printed(capsys, run, "--probe")["row"] == "icap"
    assert "no such row yet" in refusal(
        evaluate.main, [str(run), "--ask", "Who", "--row", "prefix"]
    )


def test_with_no_context_for_the_plm_the_prompter_still_reads_it(parts, world):
    class Sourced(Method):
        def prompt(self, contexts):
            lengths = torch.tensor([float(len(self.source(context))) for context in contexts])
            return Prompts(lengths[:, None, None].expand(-1, 1, 32)), None

    method, seen = Sourced(parts), []
    *_, blind = probe.variants(method, step_pairs(world.examples))
    blind.say(CONTEXTS, 3, lambda sources, prompts, _: seen.extend([sources, prompts]) or sources)
    assert seen[0] == [parts.tokenizer.join(())] * 3
    assert seen[1].encoder.equal(method.prompt(CONTEXTS)[0].encoder)
