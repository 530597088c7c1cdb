"""Taper something else. The question is the student's own, so these check only that it is fair."""

import re
from collections.abc import Iterator
from typing import Any

from assignments.checks import check, expect
from assignments.checks.evidence import losses, rows


def changed_backbones() -> Iterator[tuple[Any, Any]]:
    """Uniform and tapered twins, wherever the widths reach something outside the MLPs."""
    import model

    def shapes(gpt: Any) -> list[Any]:
        return [p.shape for name, p in gpt.named_parameters() if ".mlp." not in name]

    found = False
    for mixer in model.MIXERS:
        configs = (model.Config(257, 128, 4, w, mixer) for w in ([384] * 3, [576, 384, 192]))
        uniform, tapered = map(model.GPT, configs)
        if shapes(uniform) != shapes(tapered):
            found = True
            yield uniform, tapered
    expect(found, "in every backbone, the widths still change only the MLPs")


@check(3)
def something_else_is_tapered_on_an_equal_budget() -> None:
    for twins in changed_backbones():
        a, b = (sum(p.numel() for p in gpt.parameters()) for gpt in twins)
        expect(a == b, f"the twins have {a:,} and {b:,} parameters")


@check(2)
def the_mlps_are_uniform() -> None:
    for _, tapered in changed_backbones():
        sizes = {sum(p.numel() for p in block.mlp.parameters()) for block in tapered.blocks}
        expect(len(sizes) == 1, "the MLPs are tapered too, so two things change at once")


@check(2)
def it_is_still_causal() -> None:
    import torch

    for _, gpt in changed_backbones():
        torch.manual_seed(0)
        for weight in gpt.double().parameters():
            weight.data += 0.1 * torch.randn_like(weight)
        tokens = torch.randint(257, (1, 50))
        same = torch.allclose(gpt(tokens)[:, :41], gpt(tokens[:, :41]), atol=1e-5)
        expect(same, "a later token changes an earlier logit")


@check(3)
def the_evidence_has_a_control_and_three_seeds() -> None:
    mine = [row for row in rows() if row["experiment"] == "other"]
    arms = sorted({row["arm"] for row in mine})
    losses("other", arms, seeds=3)
    changed = {uniform.config.mixer for uniform, _ in changed_backbones()}
    ran = {(re.findall(r"--mixer (\S+)", row["command"]) or ["attention"])[-1] for row in mine}
    expect(ran & changed, "none of these runs used the backbone that you changed")
    expect(len(arms) >= 3, "a baseline, a taper and a control make three arms")
    expect(len({row["params"] for row in mine}) == 1, "the arms differ in parameters")
