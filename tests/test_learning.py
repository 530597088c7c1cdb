"""That the memories are used, shown by training small models. Minutes on two cores."""

import pytest
import torch
import torch.nn.functional as F
from conftest import SHARED, needs_download, needs_shared, slow

import model
import prepare_data
import train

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
    books = prepare_data.prepare([str(SHARED / "data/books")], 4096, max_tokens=10**6)
    flags = f"--mixer hope --layers 2 --steps 200 --val-tokens 32768 --data {books} --out a"
    loss = train.run(train.parse([*flags.split(), "--device", "cpu"]))["val_loss"]
    checkpoint = torch.load("a/ckpt.pt", weights_only=True)
    gpt = model.GPT(model.Config(**checkpoint["config"]))
    gpt.load_state_dict({k: 0 * w if "gamma" in k else w for k, w in checkpoint["model"].items()})
    assert train.validate(gpt, books, checkpoint["tokenizer"], 32768)[0] > loss + 0.01
