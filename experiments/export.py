"""Write a run as a Llama that transformers loads, with no code of ours.

    python -m experiments.export runs/cosine exported

A Llama has one MLP width, so narrower MLPs are padded with zeros: silu(0) * 0 adds nothing.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import model
from taper import UserError
from tapered_lm import checkpoints
from tapered_lm.console import Parser, command, say
from tapered_lm.files import new_folder, write_json
from tapered_lm.pretrained import import_transformers
from tapered_lm.text import EOT


def llama_weights(gpt: model.GPT) -> dict[str, torch.Tensor]:
    ours, widest = gpt.state_dict(), max(gpt.config.widths)
    theirs = {"model.embed_tokens": ours["embed.weight"], "lm_head": ours["head.weight"]}
    theirs["model.norm"] = ours["norm.weight"]
    for i, width in enumerate(gpt.config.widths):
        block = {k.split(".", 2)[2]: v for k, v in ours.items() if k.startswith(f"blocks.{i}.")}
        q, k, v = block["mixer.qkv.weight"].chunk(3)
        layer = {
            "input_layernorm": block["norm.weight"],
            "self_attn.q_proj": q,
            "self_attn.k_proj": k,
            "self_attn.v_proj": v,
            "self_attn.o_proj": block["mixer.out.weight"],
            "post_attention_layernorm": block["mlp.norm.weight"],
            "mlp.gate_proj": F.pad(block["mlp.gate.weight"], (0, 0, 0, widest - width)),
            "mlp.up_proj": F.pad(block["mlp.up.weight"], (0, 0, 0, widest - width)),
            "mlp.down_proj": F.pad(block["mlp.down.weight"], (0, widest - width)),
        }
        theirs |= {f"model.layers.{i}.{name}": weight for name, weight in layer.items()}
    return {f"{name}.weight": weight for name, weight in theirs.items()}


@torch.no_grad()
def as_llama(gpt: model.GPT) -> Any:
    transformers, config = import_transformers(), gpt.config
    sizes = transformers.LlamaConfig(  # its default RoPE is ours
        vocab_size=config.vocab_size,
        hidden_size=config.d_model,
        intermediate_size=max(config.widths),
        num_hidden_layers=len(config.widths),
        num_attention_heads=config.n_head,
        max_position_embeddings=config.context,
        rms_norm_eps=1e-6,
        tie_word_embeddings=config.tied,
        bos_token_id=config.vocab_size - 1,
        eos_token_id=config.vocab_size - 1,
    )
    llama = transformers.LlamaForCausalLM(sizes).eval()
    llama.load_state_dict(llama_weights(gpt))
    logits = llama(checkpoints.probe_tokens(config)).logits
    if not checkpoints.agree(checkpoints.probe(gpt), checkpoints.some_of(logits)):
        raise UserError("this model.py no longer computes what a Llama does, so it cannot be one")
    return llama


def merges_of(tokens: Sequence[bytes]) -> list[tuple[bytes, bytes]]:
    """The two parts that each token is made of, found by running the BPE as it was before it."""
    ranks, merges = {token: rank for rank, token in enumerate(tokens)}, []
    for token in tokens[256:]:
        parts = [bytes([byte]) for byte in token]
        while len(parts) > 2:
            pairs = [a + b for a, b in zip(parts, parts[1:], strict=False)]
            first = min(range(len(pairs)), key=lambda i: ranks.get(pairs[i], len(ranks)))
            parts[first : first + 2] = [pairs[first]]
        merges.append((parts[0], parts[1]))
    return merges


def write_tokenizer(vocabulary: Sequence[str], context: int, folder: Path) -> None:
    import tokenizers

    # Its files spell a byte as itself if that is visible, and the nth of the others as 256 + n.
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    visible = {byte: 256 + n for n, byte in enumerate(hidden)}

    def spelt(token: bytes) -> str:
        return token.decode("latin-1").translate(visible)

    tokens = [token.encode("latin-1") for token in vocabulary]
    ids = {spelt(token): i for i, token in enumerate(tokens)}
    merges = [(spelt(a), spelt(b)) for a, b in merges_of(tokens)]
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges))
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = tokenizers.decoders.ByteLevel()
    bpe.add_special_tokens([EOT])
    bpe.save(str(folder / "tokenizer.json"))
    about = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": context,
        "clean_up_tokenization_spaces": False,
    }
    special = {f"{role}_token": EOT for role in ("bos", "eos", "pad")}
    write_json(folder / "tokenizer_config.json", about | special)


@command()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("Write a run as a folder that transformers loads.")
    parser.add_argument("run", type=Path, help="a run folder, or a checkpoint in one")
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    args = parser.parse_args(argv)
    checkpoint = checkpoints.load(args.run)
    if (mixer := checkpoint["config"]["mixer"]) != "attention":
        raise UserError(f"only attention can be exported: transformers has no model like {mixer}")
    with new_folder(args.folder) as partial:
        gpt = checkpoints.trained_model(checkpoint)
        llama = as_llama(gpt)
        llama.save_pretrained(partial)
        write_tokenizer(checkpoint["tokenizer"], gpt.config.context, partial)
    sizes = f"{llama.num_parameters():,} parameters, from {model.count_parameters(gpt.config):,}"
    say(f"{args.folder} is a Llama of {sizes}")


if __name__ == "__main__":
    main()
