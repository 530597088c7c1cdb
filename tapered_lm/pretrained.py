"""Pretrained models from transformers: GPT-2 to check eval.py's scores, and Llamas for novelty."""

import re
from pathlib import Path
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


def is_transformers_model(name: str) -> bool:
    """A folder with a config.json, or an OWNER/NAME on the Hub. runs/typo is neither."""
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).parent.exists()
    return bool(on_hub) or Path(name, "config.json").exists()


class Llama(nn.Module):
    """Any model with Llama's blocks, under the names that experiments.novelty looks for."""

    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__()
        transformers, safely = import_transformers(), {"trust_remote_code": False}
        try:
            self.net = transformers.AutoModel.from_pretrained(name, **safely).float().to(device)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, **safely)
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(
                f"{name} is not a run, and transformers cannot load it: {cause}"
            ) from None
        self.blocks = getattr(self.net, "layers", [])
        parts = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}
        if not self.blocks or any(dict(b.named_children()).keys() != parts for b in self.blocks):
            raise UserError(f"{name} does not have Llama's blocks: a norm before each of two parts")
        for block in self.blocks:
            block.norm = block.input_layernorm
        self.norm, self.context = self.net.norm, self.net.config.max_position_embeddings

    def encode(self, text: str) -> list[int]:
        """With its start token, if it was trained to have one."""
        return self.tokenizer(text, verbose=False)["input_ids"]

    def features(self, tokens: Tensor) -> Tensor:
        return self.net(tokens, use_cache=False).last_hidden_state
