import re

import torch
import torch.nn.functional as F
from conftest import BYTES, CPU

import eval as evaluation
from eval import Subject
from tapered_lm.sampling import show_sample


class Reciter(torch.nn.Module):
    """A model that says its script, and notes what it was given and what had been printed."""

    def __init__(self, script, capsys):
        super().__init__()
        self.script, self.capsys, self.given, self.printed = iter(script), capsys, [], []

    def features(self, tokens, cache):
        self.given.append(tokens[0].tolist())
        self.printed.append(self.capsys.readouterr().out)
        return tokens

    def head(self, _):
        return 100.0 * F.one_hot(torch.tensor([next(self.script)]), 257)


def test_a_sample_prints_as_it_comes_and_stops_at_the_end_of_its_document(capsys):
    said = "a\u202f\u3000\u200c\U0001f469\u200d\x1b\x9b\n"
    net = Reciter([*said.encode(), 256, 65], capsys)
    show_sample(Subject(net, BYTES, 99, CPU), "")
    assert net.given[0] == [256] and net.printed[1] == "a"
    assert "".join(net.printed) + capsys.readouterr().out == said[:-3] + "??\n\n"


def test_the_flags_vary_the_samples(trained, capsys):
    def samples(flags):
        capsys.readouterr()
        evaluation.main(f"a --sample the --tokens 9 {flags}".split())
        return re.split(r"(?m)^a(?:, seed \d+)?:\n", capsys.readouterr().out)[1:]

    first, second = samples("--samples 2 --seed 4")
    assert first != second and [second] == samples("--seed 5") and len(first) <= 3 + 9 + 1
    assert samples("--temperature 0 --seed 1") == samples("--top-k 1 --seed 2") != [first]
