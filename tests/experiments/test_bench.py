import torch
from torch.utils.flop_counter import FlopCounterMode

import model
from experiments import bench

SMALL = "--layers 3 --d-model 16 --heads 2 --d-ff 128 --context 16 --batch-tokens 32 --device cpu"


def test_the_benchmark_counts_what_torch_counts_less_the_masked_half():
    gpt = model.GPT(model.Config(257, 32, 2, [48, 16], context=64))
    with FlopCounterMode(display=False) as counter:
        gpt(torch.zeros(1, 64, dtype=torch.long)).sum().backward()
    assert counter.get_total_flops() / 64 == bench.flops_per_token(gpt) + 2 * 6 * 64 * 32


def test_the_benchmark_reports_every_backbone_and_arm(capsys, monkeypatch):
    monkeypatch.setattr(bench, "matmul_peak", lambda *_: 1e12)
    bench.main(f"{SMALL} --seconds 0 --multiples 16 64".split())
    assert capsys.readouterr().out.count("\ncosine/") == 2 * len(model.MIXERS)
