"""Layer-wise novelty (section 4): how far each layer writes along what is already there.

rho_block(l) = cos(h_{l+1} - h_l, h_l)        rho_mlp(l) = cos(F_l(z_l), h_l)

python -m experiments.novelty gpt2 runs/cosine --figure novelty.png
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import eval as evaluation
from tapered_lm import figures
from tapered_lm.console import Parser, between, command, say
from tapered_lm.files import scores_file, write_json
from tapered_lm.machine import pick_device
from tapered_lm.pretrained import Llama, is_transformers_model
from tapered_lm.records import documents
from tapered_lm.task_files import locate
from tapered_lm.text import beginning


@torch.no_grad()
def cosines(net: Any, rows: Sequence[Tensor]) -> dict[str, Tensor]:
    """Both cosines for every layer and token: (layers, tokens) each."""
    stream: list[Tensor] = []  # h_0 .. h_L: what enters each block's norm, and the final norm
    added: list[Tensor] = []  # F_l(z_l)
    norms = [block.norm for block in net.blocks] + [net.norm]
    hooks = [norm.register_forward_pre_hook(lambda _, x: stream.append(x[0])) for norm in norms]
    hooks += [b.mlp.register_forward_hook(lambda _, x, y: added.append(y)) for b in net.blocks]
    block, mlp = [], []
    for row in rows:
        net.features(row[None])
        h = torch.cat(stream)
        block.append(F.cosine_similarity(h[1:] - h[:-1], h[:-1], dim=-1))
        mlp.append(F.cosine_similarity(torch.cat(added), h[:-1], dim=-1))
        stream.clear()
        added.clear()
    for hook in hooks:
        hook.remove()
    return {"block": torch.cat(block, 1).cpu(), "mlp": torch.cat(mlp, 1).cpu()}


def rows_of(
    name: str, text: str, n_tokens: int, device: torch.device
) -> tuple[Any, Sequence[Tensor]]:
    """A model, and the text's first tokens in rows that fit its context."""
    net: Any
    if is_transformers_model(name):
        net = Llama(name, device)
        ids, context = net.encode(text), min(net.context, 4096)
    else:
        subject = evaluation.load(name, device)
        net, ids, context = subject.net, subject.bpe.encode_ordinary(text), subject.context
    return net, torch.tensor(ids[:n_tokens], device=device).split(context)


def measure(net: Any, rows: Sequence[Tensor]) -> dict[str, Any]:
    """Per layer, the mean and deviation over tokens; and r against depth, ends left out."""
    result: dict[str, Any] = {"tokens": sum(map(len, rows))}
    for name, rho in cosines(net, rows).items():
        inner = rho.mean(1)[1:-1].numpy()
        defined = len(inner) > 2 and inner.std() > 0
        result[name] = rho.mean(1).tolist()
        result[f"{name}_std"] = rho.std(1, correction=0).tolist()
        result[f"r_{name}"] = np.corrcoef(range(len(inner)), inner)[0, 1] if defined else None
    return result


def draw(results: dict[str, dict[str, Any]], path: Path) -> None:
    if not (axes := figures.panels(2, 10, 3.8, sharey=True)):
        return
    for axis, name, update in zip(axes, ["block", "mlp"], ["Block's", "MLP's"], strict=True):
        for label, result in results.items():
            mean, std = (np.array(result[key][1:-1]) for key in (name, f"{name}_std"))
            depth = np.linspace(0, 1, len(result[name]))[1:-1]
            r = result[f"r_{name}"]
            label = figures.plain(label) + ("" if r is None else f" (r = {r:.2f})")
            axis.plot(depth, mean, "o-", markersize=3, label=label)
            axis.fill_between(depth, mean - std, mean + std, alpha=0.12)
        axis.set(title=f"{update} update", xlabel="relative depth (first and last layer left out)")
        axis.legend(frameon=False, fontsize=8)
    axes[0].set_ylabel("cosine with the block's input\n(mean and deviation over tokens)")
    figures.save(axes, path)


@command(memory_flag="--tokens")
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("Layer-wise novelty.")
    add = parser.add_argument
    add("runs", nargs="*", default=["gpt2"], help="runs, GPT-2 sizes or Llamas (default: gpt2)")
    add("--data-dir", type=Path, help="as for eval.py (default: download WikiText)")
    add("--text", type=Path, help="measure on this file, not on WikiText-2's test set")
    add("--tokens", type=between(1, 10**6), default=2048, help="default: 2048")
    add("--json", type=scores_file, help="write the figures to this file too")
    add("--figure", type=Path, default="runs/novelty.png", help="default: runs/novelty.png")
    add("--device", help="default: cuda, mps or cpu, whichever is there")
    args = parser.parse_args(argv)
    wikitext = evaluation.TASKS["wikitext"].files[0]  # OURS: we do not know the paper's split
    source = documents(args.text or locate(wikitext, 0, args.data_dir))
    text = beginning(source, 16 * args.tokens + 1000)  # few tokens are as long as 16 characters
    device, results = pick_device(args.device), {}
    for name in args.runs:
        result = results[name] = measure(*rows_of(name, text, args.tokens, device))
        say(f"{name}, {result['tokens']} tokens\nlayer  block           mlp")
        for i in range(len(result["mlp"])):
            cells = (f"{result[k][i]:+.4f} +-{result[k + '_std'][i]:.3f}" for k in ("block", "mlp"))
            say(f"{i:5}  {' '.join(cells)}")
        rs = (result["r_block"], result["r_mlp"])
        say(
            "    r  " + " ".join("undefined".ljust(15) if r is None else f"{r:<+15.3f}" for r in rs)
        )
    if args.json:
        write_json(args.json, results)
    draw(results, args.figure)


if __name__ == "__main__":
    main()
