"""Pretrained GPT-2 from transformers, to check eval.py against published scores."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import model
from model import Cache
from taper import UserError


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise UserError("this needs the gpt2 extra: pip install transformers") from None
    transformers.logging.disable_progress_bar()
    return transformers


def is_gpt2(name: str) -> bool:
    return name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")


class GPT2(nn.Module):
    """Pretrained GPT-2 behind model.GPT's interface, so that one piece of code scores both."""

    def __init__(self, name: str, device: torch.device, dtype: str) -> None:
        super().__init__()
        transformers = import_transformers()
        net: Any = transformers.GPT2Model.from_pretrained(f"openai-community/{name}")
        net.eval().requires_grad_(False).to(device)
        onednn = device.type == "cpu" and dtype == "fp32" and torch.backends.mkldnn.is_available()
        for block in net.h:
            block.mlp.act = nn.GELU("tanh")  # the same function, in one kernel
            for owner in block.attn, block.mlp:
                for key, layer in owner.named_children():
                    if key.startswith("c_"):
                        setattr(owner, key, Dense(layer.weight.T, layer.bias, onednn))
            block.norm = block.ln_1  # GPT's name for it, which experiments.novelty looks for
        self.net, self.blocks, self.norm = net, net.h, net.ln_f
        self.head = Dense(net.wte.weight, None, onednn)

    def features(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        start = model.tokens_seen(model.state_of(self.blocks[0], cache))
        h = self.net.wte(tokens) + self.net.wpe.weight[start : start + tokens.size(1)]
        for block in self.blocks:
            qkv = block.attn.c_attn(block.norm(h)).chunk(3, dim=-1)
            q, k, v = (model.split_heads(x, self.net.config.n_head) for x in qkv)
            heads = model.attend(q, k, v, model.state_of(block, cache))
            z = h + block.attn.c_proj(model.merge_heads(heads))
            h = z + block.mlp(block.ln_2(z))
        return self.norm(h)


class Dense(nn.Module):
    """x W + b. In fp32 on a CPU it calls oneDNN, twice as fast as torch's default on AMD cores."""

    def __init__(self, weight: Tensor, bias: Tensor | None, onednn: bool) -> None:
        super().__init__()
        self.weight = weight.contiguous().to_mkldnn() if onednn else weight
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous().to_mkldnn() if self.weight.is_mkldnn else x
        return F.linear(x, self.weight, self.bias).to_dense()
