"""That the memories are used, and that retrieval can be measured: small models are trained."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from conftest import SHARED, needs_download, needs_shared, slow
from torch.nn.utils.rnn import pad_sequence

import eval as evaluation
import model
import prepare_data
import train
from tapered_lm import machine
from tapered_lm.tokens import TokenFolder
from tapered_lm.validation import validate

pytestmark = slow


def recall_batch(rows, rng):
    """8 key-value pairs, 32 fillers (4 chunks), then the keys in a new order. 16 values."""
    keys = torch.rand(rows, 16, generator=rng).argsort(1)[:, :8]
    values = 16 + torch.randint(16, (rows, 8), generator=rng)
    order = torch.rand(rows, 8, generator=rng).argsort(1)
    pairs, filler = torch.stack([keys, values], -1).flatten(1), torch.full((rows, 32), 32)
    return torch.cat([pairs, filler, keys.gather(1, order)], 1), values.gather(1, order)


def test_titans_recalls_from_chunks_back_and_only_through_its_writes():
    gpt = model.GPT(model.Config(33, 64, 2, [64], "titans", chunk=8))
    optimizer, rng = torch.optim.AdamW(gpt.parameters(), 3e-3), torch.Generator().manual_seed(0)
    for _ in range(400):
        tokens, answers = recall_batch(16, rng)
        optimizer.zero_grad()
        F.cross_entropy(gpt(tokens)[:, -8:].mT, answers).backward()
        torch.nn.utils.clip_grad_norm_(gpt.parameters(), 1.0)
        optimizer.step()
    tokens, answers = recall_batch(256, rng)

    @torch.no_grad()
    def accuracy():
        return (gpt(tokens)[:, -8:].argmax(-1) == answers).float().mean().item()

    with_writes = accuracy()
    gpt.blocks[0].mixer.max_theta = 0
    print(f"recall {with_writes:.3f}, without writes {accuracy():.3f}")
    assert with_writes > 0.8 and accuracy() == pytest.approx(1 / 16, abs=0.03)


@needs_shared
@needs_download
def test_hope_beats_itself_with_its_memory_off():
    books = prepare_data.prepare([str(SHARED / "data/books")], 4096, max_tokens=10**7)
    flags = f"--mixer hope --layers 1 --steps 500 --val-tokens 32768 --data {books} --out a"
    flags += " --optimizer muon --lr 0.01"
    loss = train.train([*flags.split(), "--device", "cpu"])["val_loss"]
    checkpoint = torch.load("a/ckpt.pt", weights_only=True)
    gpt = model.GPT(model.Config(**checkpoint["config"]))
    gpt.load_state_dict({k: 0 * w if "gamma" in k else w for k, w in checkpoint["model"].items()})
    without = validate(gpt, TokenFolder(books), 32768, "fp32").loss
    print(f"Hope: {loss:.4f}, without its memory {without:.4f}")
    assert without > loss + 0.01


@needs_download
def test_a_model_trained_on_needle_prompts_retrieves():
    bpe, rng = prepare_data.tokenizer(prepare_data.vocabulary(4096)), random.Random(0)
    gpt, cpu = model.GPT(model.Config(4096, 128, 2, [128, 128], context=384)), torch.device("cpu")
    hay = "Some grass grows here. It rains a lot, they say. Nobody minds that much.".split()
    subject = evaluation.Subject(gpt, bpe, 384, cpu)

    def score():  # its prompts have another seed than the training prompts
        answer = functools.partial(evaluation.greedy_answers, subject, 8192, 128)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(evaluation, "NIAH", {"S-NIAH-1": evaluation.NIAH["S-NIAH-1"]})
            return next(evaluation.score_niah(answer, bpe, hay, [384], 100))["S-NIAH-1@384"]

    before, steps = score(), 600
    optimizers = train.make_optimizers(gpt, "muon")
    for step in range(steps):
        rows, labels = [], []
        for _ in range(16):
            prompt, (value,) = evaluation.niah_prompt("S-NIAH-1", 384, bpe, hay, rng)
            asked, answer = bpe.encode(prompt), bpe.encode(f": {value}.")
            rows.append(torch.tensor(asked + answer))
            labels.append(torch.tensor([-1] * len(asked) + answer))
        tokens = pad_sequence(rows, batch_first=True)[:, :-1]
        targets = pad_sequence(labels, batch_first=True, padding_value=-1)[:, 1:]
        gpt.zero_grad()
        with machine.autocast(cpu, machine.native_dtype(cpu)):
            logits = gpt.head(gpt.features(tokens)[targets >= 0])
            F.cross_entropy(logits, targets[targets >= 0]).backward()
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = 4e-3 * min((step + 1) / 20, 1 - step / steps)
            optimizer.step()
    after = score()
    print(f"S-NIAH-1: {before:.0f} before training, {after:.0f} after")
    assert before == 0 and after > 50
