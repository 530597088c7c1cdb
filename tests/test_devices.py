"""Every backbone, resuming and scoring on each device that this machine has, against the CPU."""

import pytest
import torch
from conftest import BYTES, SMALL, before_step, ctrl_c, error_of, prose, random_gpt, run, scores

import eval as evaluation
import model
import train
from eval import Subject
from tapered_lm import batching, machine

AVAILABLE = dict(cpu=True, cuda=torch.cuda.is_available(), mps=torch.backends.mps.is_available())
pytestmark = [
    pytest.mark.parametrize("mixer", model.MIXERS),
    pytest.mark.parametrize(
        "device",
        [
            pytest.param(name, marks=pytest.mark.skipif(not there, reason=f"no {name}"))
            for name, there in AVAILABLE.items()
        ],
    ),
]


def test_logits_and_gradients_are_the_cpus_in_float64(mixer, device):
    tokens, results = torch.arange(80).view(2, 40) ** 2 % 257, []
    for gpt in random_gpt(mixer).double(), random_gpt(mixer).to(device):
        logits = gpt(tokens.to(gpt.embed.weight.device))
        gradients = torch.autograd.grad(logits.logsumexp(-1).mean(), gpt.parameters())
        results.append([x.cpu().float() for x in (logits, *gradients)])
    torch.testing.assert_close(*results, atol=2e-3, rtol=2e-3)


def test_no_later_token_leaks_in_the_devices_own_precision(mixer, device):
    gpt, tokens = random_gpt(mixer).to(device), torch.arange(40, device=device)[None]
    changed, where = torch.where(tokens < 21, tokens, 99), torch.device(device)
    with machine.autocast(where, machine.native_dtype(where)):
        torch.testing.assert_close(gpt(tokens)[:, :21], gpt(changed)[:, :21])


def test_a_run_resumes_there_and_opens_on_the_cpu(mixer, device, corpus, monkeypatch):
    flags = f"--mixer {mixer} --device {device}"
    whole = run(flags)["val_loss"]
    before_step(monkeypatch, 7, ctrl_c)
    error_of(f"{SMALL} {flags} --out a")
    assert train.run(resume="a")["val_loss"] == pytest.approx(whole, abs=0.02)
    assert scores("a --tasks val")["val"]["loss"] == pytest.approx(whole, abs=0.03)


def test_scores_and_answers_are_the_cpus_in_float64(mixer, device):
    questions = [evaluation.choose(prose(n), ["yes", "not at all"], 0) for n in range(1, 9)]
    results = []
    for gpt in random_gpt(mixer).double(), random_gpt(mixer).to(device):
        subject = Subject(gpt, BYTES, 32, gpt.embed.weight.device)
        answers = batching.greedy_answers(subject, 64, 3, ["the cat", "a dog"], "")
        results.append((torch.tensor(evaluation.log_likelihoods(subject, questions)[0]), answers))
    torch.testing.assert_close(results[0][0], results[1][0], atol=0.01, rtol=0)
    assert results[0][1] == results[1][1]
