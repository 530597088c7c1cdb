import pytest
import slow_mixers
import torch
import torch.nn.functional as F
from conftest import (
    random_gpt,
)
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
def test_recomputing_a_long_sequence_saves_memory_and_keeps_its_gradients(mixer, monkeypatch):
    gpt, tokens = random_gpt(mixer, widths=[16], context=1024, chunk=64), random_tokens(1, 2100)

    def tensors_kept_and_gradients():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(0) or x, lambda x: x):
            total = gpt(tokens).sum()
        return len(kept), torch.autograd.grad(total, gpt.parameters())

    few, recomputed = tensors_kept_and_gradients()
    monkeypatch.setattr(model, "recomputed", lambda step, *inputs: step(*inputs))
    many, stored = tensors_kept_and_gradients()
    assert few < 0.7 * many
    torch.testing.assert_close(recomputed, stored)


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
    for name in [name for name in uniform if name not in same_shape and "mlp" in name]:
        common = tuple(map(slice, map(min, uniform[name].shape, tapered[name].shape)))
        assert torch.equal(uniform[name][common], tapered[name][common]) and uniform[name].any()
    assert not torch.equal(uniform["embed.weight"], weights([64], seed=1)["embed.weight"])


@every_mixer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("repeated", [False, True])
def test_nothing_grows_without_bound_over_16k_tokens(mixer, dtype, repeated):
    # Norms bound the logits whatever happens, so look at the residual stream and the memories.
    gpt, cache = random_gpt(mixer, widths=[32], context=1024, chunk=64), {}
    tokens = torch.full((1, 16384), 7) if repeated else random_tokens(1, 16384)
    with torch.no_grad(), torch.autocast("cpu", dtype):
        stream = gpt.blocks[0](gpt.embed(tokens), cache)
    memories = [x for state in cache.values() for x in state.get("memory", ())]
    assert max(x.abs().max() for x in [stream, *memories]) < 100


@pytest.mark.parametrize("mixer", ["titans", "hope"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_memories_stay_in_fp32_and_have_finite_gradients(mixer, dtype):
    gpt, cache = random_gpt(mixer), {}
    with torch.autocast("cpu", dtype):
        gpt(torch.full((1, 256), 7), cache).float().mean().backward()
    assert {x.dtype for state in cache.values() for x in state.get("memory", ())} == {torch.float32}
    assert all(p.grad.isfinite().all() for p in gpt.parameters())


@pytest.mark.parametrize("mixer", ["titans", "hope"])
@pytest.mark.parametrize("lengths", [(768, 1024), (2560, 4096)])  # the longer are recomputed
def test_more_chunks_do_not_mean_more_to_compile(mixer, lengths):
    def nodes_compiled(length):
        nodes = []
        torch.compiler.reset()
        gpt = model.GPT(model.Config(257, 16, 2, [16], mixer, context=256, chunk=64))
        count = lambda graph, _: nodes.append(len(graph.graph.nodes)) or graph  # noqa: E731
        torch.compile(gpt, backend=count, dynamic=False)(torch.zeros(2, length, dtype=torch.long))
        return sum(nodes)

    assert nodes_compiled(lengths[0]) == nodes_compiled(lengths[1]) > 0


class Students(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        d = config.d_model
        self.norm_out, self.identity = torch.nn.LayerNorm(d), torch.nn.Parameter(torch.eye(d))
        self.w1, self.table = torch.nn.Parameter(torch.rand(d, d)), torch.nn.Embedding(4, d)
        self.out, self.readout, self.rates = (torch.nn.Linear(d, d) for _ in range(3))


def test_a_new_backbone_keeps_the_first_values_that_it_chose(monkeypatch):
    monkeypatch.setitem(model.MIXERS, "students", (Students, model.SwiGLU))

    def second_mixer(widths, seed=0):
        return model.GPT(model.Config(257, 64, 2, widths, "students", seed=seed)).blocks[1].mixer

    m = second_mixer([32, 32])
    assert torch.equal(m.identity, torch.eye(64)) and m.norm_out.weight.min() == 1
    assert m.w1.min() >= 0 and m.table.weight.std() > 0.8
    assert not m.out.weight.any() and not m.out.bias.any()
    for layer in m.readout, m.rates:
        assert layer.weight.std().item() == pytest.approx(0.5 / 8, rel=0.05)
    torch.rand(3)  # neither the caller's random numbers nor a wider first MLP changes them
    torch.testing.assert_close(second_mixer([48, 16]).state_dict(), m.state_dict(), rtol=0, atol=0)
    assert not torch.equal(second_mixer([32, 32], seed=1).w1, m.w1)


def test_attention_does_not_trust_is_causal_on_mps(monkeypatch):
    class OnMPS(torch.Tensor):
        is_mps = True

    def leaky(q, k, v, is_causal=False, attn_mask=None):
        return fused(q, k, v, attn_mask)

    fused, qkv = F.scaled_dot_product_attention, torch.randn(3, 1, 1, 600, 4)
    expected = fused(*qkv, is_causal=True)
    monkeypatch.setattr(F, "scaled_dot_product_attention", leaky)
    assert torch.allclose(model.attend(*qkv.as_subclass(OnMPS), {}), expected, atol=1e-5)


def test_top_k_draws_among_the_k_likeliest():
    gpt, prompts = random_gpt("attention"), random_tokens(1, 5).expand(300, -1)
    drawn = model.generate(gpt, prompts, 1, temperature=50, top_k=3)
    assert set(drawn.flatten().tolist()) == set(gpt(prompts)[0, -1].topk(3).indices.tolist())


def test_padding_the_output_layer_changes_no_logit_and_no_gradient():
    head, h = random_gpt("attention").head, torch.randn(2, 3, 16)
    plain, fast = head(h), model.padded(head, h)
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.exp().sum(), head.weight) for x in (fast, plain))
    )


@pytest.mark.parametrize("init, output", [("plain", 0.04), ("gpt2", 0.01)])
def test_the_ordinary_initialisations(init, output):
    block = model.GPT(model.Config(257, 256, 2, [64] * 8, "gated", init=init)).blocks[3]
    for name, weight in block.named_parameters():
        if weight.ndim == 2:
            expected = output if name.endswith(("out.weight", "down.weight")) else 0.04
            assert weight.std().item() == pytest.approx(expected, rel=0.03)
