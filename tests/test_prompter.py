"""The methods and the recall loop."""

import copy
from dataclasses import replace

import pytest
import torch
from conftest import CPU, NO_SCALER, gradients, results

import data
import train
from icap.runs import Run
from prompter import METHODS, FineTuning, ICap, PromptTuning, recall, recall_at_once
from scripts import bench
from settings import Settings


def teach(method, pairs, steps, lr):
    optimizer = torch.optim.AdamW([p for p in method.parameters() if p.requires_grad], lr)
    method.train()
    for _ in range(steps):
        train.backward(method, method, pairs, CPU, NO_SCALER)
        train.update(method, optimizer, NO_SCALER)
    return method.eval()


def test_trainable_parameters_follow_the_formulas(finished):
    run = Run.open(finished)
    V, D, P = run.parts().plm.config.vocabulary, 16, 514
    attention_block, feed_forward, norm = 4 * (D * D + D), 8 * D * D + 5 * D, 2 * D
    encoder = P * D + norm + attention_block + feed_forward + 2 * norm
    bart = V * D + 2 * encoder + attention_block + norm
    stopper = (D + 1) * 500 + 501 * 100 + 101 * 2
    lengths = {name: run.settings.recipes[name].lengths for name in METHODS}
    expected = {
        "unprompted": 0,
        "icap": V * D + D + encoder + sum(lengths["icap"]) * D + D * D + stopper,
        "prompt": sum(lengths["prompt"]) * D,
        "prefix": 2 * D * (2 * lengths["prefix"][0] + lengths["prefix"][1]),
        "pointer": V * D + D + encoder + (D + 1) * (len(run.relations) + 2 + 2),
        "finetune": bart,
        "qa": bart,
        "oracle": bart,
    }
    for row, count in results(run)["parameters"].items():
        assert count == expected[row.split("-")[0]], row


@pytest.mark.parametrize("name", ["icap", "prompt", "prefix"])
def test_the_plm_stays_bit_identical_and_every_prompt_parameter_learns(parts, world, name):
    before, method = copy.deepcopy(parts.plm.state_dict()), METHODS[name](parts)
    pairs = data.step_pairs(world.splits["train"])
    loss, others, _ = method(pairs)
    sum(others.values(), loss).backward()
    found = gradients(method)
    assert set(found) == {key for key, _ in method.named_parameters() if not key.startswith("plm.")}
    for key, gradient in found.items():
        if "." not in key:  # slots, vectors, prefixes: each vector on its own
            assert gradient.abs().sum(-1).min() > 0, key
        elif not key.endswith("key.bias"):  # softmax ignores a shift common to all keys
            assert gradient.any(), key
    teach(method, pairs, 2, 0.01)
    assert all(torch.equal(before[key], t) for key, t in parts.plm.state_dict().items())


@pytest.mark.parametrize("name, noisy", [("prompt", False), ("prefix", False), ("finetune", True)])
def test_a_frozen_plm_runs_without_dropout(parts, world, name, noisy):
    plm = type(parts.plm)(replace(parts.plm.config, dropout=0.5))
    method, pairs = METHODS[name](replace(parts, plm=plm)).train(), data.step_pairs(world.examples)
    assert (method(pairs)[0] != method(pairs)[0]) == noisy


def test_eight_overfitted_examples_are_generated_exactly_with_prompts(parts, world):
    method, examples = ICap(parts), world.splits["train"][:8]
    method.plm.requires_grad_(True)  # a random PLM has no facts to draw out
    teach(method, data.step_pairs(examples), 120, 5e-3)
    chains = recall(method, [e.question for e in examples], 4, 12)
    assert [tuple(chain.stopped()) for chain in chains] == [e.facts for e in examples]


def test_icap_writes_prompts_from_the_context_and_prompt_tuning_does_not(parts):
    contexts = [("Who is the father",), ("Who is the spouse",)]
    assert not torch.allclose(*ICap(parts).prompt(contexts)[0].encoder)
    assert torch.equal(*PromptTuning(parts).prompt(contexts)[0].encoder)


class Scripted:
    """Says how many parts its context has. The question is the step at which to stop."""

    settings = Settings()

    def __init__(self, room=99):
        self.calls, self.room = [], room

    def say(self, contexts, limit):
        self.calls.append(contexts)
        return [(f"fact {len(c)}", float(c[0] == str(len(c)))) for c in contexts]

    def fits(self, context):
        return len(context) <= self.room


def test_recall_takes_a_fixed_number_of_steps_and_feeds_each_fact_back():
    method = Scripted()
    assert [c.facts for c in recall(method, ["1"], 3, 9)] == [["fact 1", "fact 2", "fact 3"]]
    assert method.calls[-1] == [("1", "fact 1", "fact 2")]


def test_the_stopper_cuts_a_chain_and_says_whether_it_fired():
    cut = [chain.stopped() for chain in recall(Scripted(), ["1", "9", "2", "3"], 3, 9)]
    assert [len(chain.facts) for chain in cut] == [1, 3, 2, 3]
    assert [chain.ended for chain in cut] == [True, False, True, True]


def test_a_chain_ends_when_the_models_have_no_room():
    assert recall(Scripted(room=3), ["q"], 9, 9)[0].facts == ["fact 1", "fact 2"]


def test_a_single_pass_is_split_into_facts():
    method = Scripted(room=3)
    method.say = lambda contexts, limit: [("a;b; c; d", 0.0)]
    assert recall_at_once(method, ["q"], 9)[0].facts == ["a;b", "c"]


def test_skipping_padding_and_unused_states_changes_no_gradient(parts, world):
    method, pairs = ICap(parts), data.step_pairs(world.examples)[:9]
    peer = bench.peer_of(method)
    train.backward(method, peer, pairs, CPU, NO_SCALER)
    train.backward(method, method, pairs, CPU, NO_SCALER)
    torch.testing.assert_close(method.slots.grad, peer.slots.grad, rtol=1e-3, atol=1e-5)


def test_fine_tuning_can_leave_the_embeddings_alone(parts):
    frozen = replace(parts, settings=replace(parts.settings, freeze_embeddings=True))
    names = [key for key, p in FineTuning(frozen).named_parameters() if not p.requires_grad]
    assert names == ["plm.tokens.weight"]


def test_a_frozen_encoder_has_no_dropout_beside_a_decoder_that_is_trained(parts):
    method = FineTuning(parts)
    method.plm.encoder.requires_grad_(False)
    assert not any(module.training for module in method.train().plm.encoder.modules())
    assert all(module.training for module in method.plm.decoder.modules())
