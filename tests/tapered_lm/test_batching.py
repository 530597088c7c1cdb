import pytest
from conftest import BYTES, CPU

import eval as evaluation
import model
from eval import Subject
from tapered_lm import batching


@pytest.mark.parametrize("mixer", ["titans", "hope"])
def test_batches_are_sized_with_the_memories_counted(mixer):
    gpt = model.GPT(model.Config(257, 256, 2, [2048], mixer))  # 2 MiB of memory for each row
    subject, rows = Subject(gpt, BYTES, 128, CPU), []
    gpt.embed.register_forward_hook(lambda _, x, y: rows.append(len(y)))
    evaluation.log_likelihoods(subject, [evaluation.choose("abc", ["de", "fg"], 0)] * 20, 64)
    batching.greedy_answers(subject, 64, 1, ["ab"] * 20, "")
    assert max(rows) * 2**21 <= 64 * 2**17
