import pytest
import slow_mixers
import torch
from conftest import random_gpt
from torch.utils.flop_counter import FlopCounterMode

import model

every_mixer = pytest.mark.parametrize("mixer", model.MIXERS)


def random_tokens(*shape):
    return torch.randint(257, shape, generator=torch.Generator().manual_seed(1))


def assert_same_function(fast, slow, length, tolerance):
    x = torch.randn(2, length, 16, dtype=torch.float64, requires_grad=True)
    weights, inputs = torch.randn_like(x), [x, *fast.parameters()]
    results = []
    for y in fast(x), torch.stack([slow(fast, row) for row in x]):
        results.append(
            [y, *torch.autograd.grad((y * weights).sum(), inputs, materialize_grads=True)]
        )
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("mixer", ["attention", "gated"])
@pytest.mark.parametrize("context", [4, 32])  # beyond the table of angles, and inside it
def test_attention_equals_the_slow_version(mixer, context):
    fast = random_gpt(mixer, context=context).double().blocks[0].mixer
    assert_same_function(fast, slow_mixers.attention, 9, 1e-5)  # the angles are fp32


# The 4 persistent vectors come first, so with chunks of 8 the borders are at 4, 12 and 20.
@pytest.mark.parametrize("length", [1, 3, 4, 5, 12, 16, 23])
def test_titans_equals_the_slow_version(length):
    fast = random_gpt("titans").double().blocks[0].mixer
    assert_same_function(fast, slow_mixers.titans, length, 1e-9)


@pytest.mark.parametrize("length", [1, 3, 4, 5, 16, 17, 38])  # periods 4 and 16
def test_hope_equals_the_slow_version(length):
    assert_same_function(random_gpt("hope").double().blocks[0].mlp, slow_mixers.hope, length, 1e-9)


@pytest.mark.parametrize("mixer", ["titans", "hope"])
def test_recomputing_a_long_sequence_keeps_its_gradients(mixer, monkeypatch):
    gpt, tokens = random_gpt(mixer, widths=[16], context=1024, chunk=64), random_tokens(1, 2100)
    recomputed = torch.autograd.grad(gpt(tokens).sum(), gpt.parameters())
    monkeypatch.setattr(model, "recomputed", lambda step, *inputs: step(*inputs))
    torch.testing.assert_close(recomputed, torch.autograd.grad(gpt(tokens).sum(), gpt.parameters()))


@every_mixer
def test_no_later_token_and_no_other_row_changes_a_logit(mixer):
    gpt, tokens = random_gpt(mixer), random_tokens(2, 40)
    logits = gpt(tokens)
    for cut in range(1, 40):
        changed = (tokens + 1) % 257
        changed[0, :cut] = tokens[0, :cut]
        other = gpt(changed)
        assert torch.equal(other[0, :cut], logits[0, :cut])
        assert not torch.equal(other[0, cut], logits[0, cut])


@every_mixer
@pytest.mark.parametrize("pieces", [[1] * 40, [4, 8, 28], [16, 1, 23], [3, 30, 1, 6]])
def test_feeding_in_pieces_gives_the_logits_of_one_pass(mixer, pieces):
    gpt, tokens, cache = random_gpt(mixer).double(), random_tokens(2, 40), {}
    stepwise = torch.cat([gpt(piece, cache) for piece in tokens.split(pieces, 1)], dim=1)
    torch.testing.assert_close(stepwise, gpt(tokens))


@every_mixer
def test_greedy_generation_equals_rereading_the_prompt(mixer):
    gpt, tokens = random_gpt(mixer, tied=False).double(), random_tokens(2, 5)
    generated = model.generate(gpt, tokens, 20)
    whole = gpt(torch.cat([tokens, generated], dim=1))
    assert torch.equal(whole[:, 4:-1].argmax(-1), generated)


@every_mixer
def test_a_new_token_does_not_cost_a_pass_over_the_prompt(mixer):
    gpt, cache = random_gpt(mixer), {}
    with FlopCounterMode(display=False) as prompt:
        gpt(random_tokens(1, 512), cache)
    with FlopCounterMode(display=False) as one_more:
        gpt(random_tokens(1, 1), cache)
    assert one_more.get_total_flops() < prompt.get_total_flops() / 50


@every_mixer
def test_twins_start_from_the_same_weights(mixer):
    def weights(widths, seed=0):
        return model.GPT(
            model.Config(257, 32, 2, widths, mixer, init="fixed", seed=seed)
        ).state_dict()

    uniform, tapered = weights([64, 64, 64]), weights([96, 64, 32])
    same_shape = [name for name in uniform if uniform[name].shape == tapered[name].shape]
    assert any("blocks.1.mlp" in name for name in same_shape)
    assert all(torch.equal(uniform[name], tapered[name]) for name in same_shape)
    assert not torch.equal(uniform["embed.weight"], weights([64], seed=1)["embed.weight"])


@every_mixer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("repeated", [False, True])
def test_nothing_overflows_on_16k_tokens(mixer, dtype, repeated):
    gpt = random_gpt(mixer, widths=[32], context=1024, chunk=64)
    tokens = torch.full((1, 16384), 7) if repeated else random_tokens(1, 16384)
    with torch.no_grad(), torch.autocast("cpu", dtype):
        assert gpt(tokens).abs().max() < 100


@pytest.mark.parametrize("mixer", ["titans", "hope"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_memories_stay_in_fp32_and_have_finite_gradients(mixer, dtype):
    gpt, cache = random_gpt(mixer), {}
    with torch.autocast("cpu", dtype):
        gpt(torch.full((1, 256), 7), cache).float().mean().backward()
    assert {x.dtype for state in cache.values() for x in state.get("memory", ())} == {torch.float32}
    assert all(p.grad.isfinite().all() for p in gpt.parameters())
