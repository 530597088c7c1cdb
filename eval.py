"""The paper's evaluation: perplexity and eight tasks (Table 2), retrieval (Table 3), sampling.

    python eval.py runs/uniform runs/cosine
    python eval.py runs/cosine --tasks niah
    python eval.py gpt2

Prompts and scoring follow lm-evaluation-harness, zero-shot; retrieval follows RULER.
The method is all in the first half; from load() on come models, files and flags.
"""

import argparse
import bisect
import functools
import itertools
import json
import math
import random
import re
import statistics
import sys
import time
import uuid
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode

import tiktoken
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import model
import prepare_data
import train
from model import Cache
from prepare_data import say

T = TypeVar("T")
Row = dict[str, Any]


@dataclass
class Subject:
    """A model under test."""

    net: model.LanguageModel
    bpe: tiktoken.Encoding
    context: int
    device: torch.device
    run: Row | None = None  # what its checkpoint says besides the weights; None for GPT-2


# ---- The tasks: from a row of a file to a question


class Question(NamedTuple):
    candidates: list[tuple[str, str]]  # (context, continuation)
    gold: int = 0


def choose(context: str, answers: Sequence[str], gold: int) -> Question:
    return Question([(context, " " + answer) for answer in answers], gold)


def lambada(row: Row) -> Question:
    context, word = row["text"].rsplit(" ", 1)
    return choose(context, [word], 0)


def piqa(row: Row) -> Question:
    answers = [row["sol1"], row["sol2"]]
    return choose(f"Question: {row['goal']}\nAnswer:", answers, int(row["label"]))


def hellaswag(row: Row) -> Question:
    def clean(text: str) -> str:  # wikiHow's markers, such as [header]
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    context = clean(f"{row['activity_label']}: {row['ctx_a']} {row['ctx_b'].capitalize()}")
    return choose(context, [clean(ending) for ending in row["endings"]], int(row["label"]))


def winogrande(row: Row) -> Question:
    before, rest = row["sentence"].split("_", 1)  # two contexts, one ending
    contexts = before + row["option1"], before + row["option2"]
    return Question([(context, " " + rest.strip()) for context in contexts], int(row["answer"]) - 1)


def arc(row: Row) -> Question:
    if "choices" in row:  # the Hub's layout
        stem, texts, labels = row["question"], row["choices"]["text"], row["choices"]["label"]
    else:  # the publisher's
        stem, choices = row["question"]["stem"], row["question"]["choices"]
        texts, labels = [c["text"] for c in choices], [c["label"] for c in choices]
    return choose(f"Question: {stem}\nAnswer:", texts, labels.index(row["answerKey"]))


def siqa(row: Row) -> Question:
    answers = [row["answerA"], row["answerB"], row["answerC"]]
    return choose(f"Q: {row['context']} {row['question']}\nA:", answers, int(row["label"]) - 1)


def boolq(row: Row) -> Question:
    context = f"{row['passage']}\nQuestion: {row['question']}?\nAnswer:"
    return choose(context, ["no", "yes"], int(row["label"]))


def wikitext_documents(text: str) -> list[str]:
    documents: list[list[str]] = [[]]
    for line in text.split("\n"):
        title = line.replace("= = =", "===").replace("= =", "==").strip()
        if title.startswith("= ") and title.endswith(" ="):
            documents.append([])
        documents[-1].append(line)
    return [document for document in map("\n".join, documents) if document.strip()]


def detokenise(text: str) -> str:
    """Undo WikiText's spacing, by the harness's rules and in its order."""
    text = re.sub(r" @([-,.])@ ", r"\1", text.replace("s '", "s'"))
    for mark in ":;.!?,":
        text = text.replace(f" {mark} ", f"{mark} ")
    for left, right in "()", "[]", "{}", '""', "''":
        pair = rf"({re.escape(left)})\s*([^{re.escape(right)}]*?)\s*({re.escape(right)})"
        text = re.sub(pair, r"\1\2\3", text)
    for old in "= = = =", "= = =", "= =", " \N{DEGREE SIGN} ", " \n", "\n ":
        text = text.replace(old, old.replace(" ", ""))
    return text.replace(" N ", " 1 ").replace(" 's", "'s")


class Task(NamedTuple):
    files: list[str]  # under --data-dir: the rows, then their labels if those are kept apart
    rows: int  # in the whole set
    question: Callable[[Row], Question] | None = None
    metrics: Sequence[str] = ("acc",)  # the first is the paper's choice


TASKS = {
    "wikitext": Task(
        ["wikitext-2-raw/wiki.test.raw"], 62, None, ["word_perplexity", "bits_per_byte"]
    ),
    "lambada": Task(["lambada/lambada_test.jsonl"], 5153, lambada, ["acc", "perplexity"]),
    "piqa": Task(["piqa/valid.jsonl", "piqa/valid-labels.lst"], 1838, piqa, ["acc", "acc_norm"]),
    "hellaswag": Task(["hellaswag/hellaswag_val.jsonl"], 10042, hellaswag, ["acc_norm", "acc"]),
    "winogrande": Task(["winogrande/dev.jsonl"], 1267, winogrande),
    "arc_easy": Task(["arc/ARC-Easy-Test.jsonl"], 2376, arc, ["acc", "acc_norm"]),
    "arc_challenge": Task(["arc/ARC-Challenge-Test.jsonl"], 1172, arc, ["acc_norm", "acc"]),
    "siqa": Task(["siqa/dev.jsonl", "siqa/dev-labels.lst"], 1954, siqa),
    "boolq": Task(["boolq/val.jsonl"], 3270, boolq),
}
EIGHT = [name for name, task in TASKS.items() if task.question]


# ---- Metrics


def score_task(subject: Subject, name: str, questions: list[Question], budget: int) -> Row:
    result: Row = {"n": len(questions), "partial": len(questions) != TASKS[name].rows}
    if name == "wikitext":
        return result | perplexities(subject, [q.candidates[0][1] for q in questions], budget)
    scores, greedy = log_likelihoods(subject, questions, budget, name)
    if name == "lambada":  # there is nothing to choose from: the model must produce the word
        result |= mean_and_error("acc", [is_greedy for (is_greedy,) in greedy])
        return result | {"perplexity": exp(-statistics.fmean(s for (s,) in scores)), "chance": 0.0}
    for metric in TASKS[name].metrics:
        hits = [is_right(q, row, metric) for q, row in zip(questions, scores, strict=True)]
        result |= mean_and_error(metric, hits)
    if name == "boolq":  # always giving the commoner answer beats guessing
        yes = statistics.fmean(question.gold for question in questions)
        return result | {"majority": max(yes, 1 - yes)}
    return result | {"chance": statistics.fmean(1 / len(q.candidates) for q in questions)}


def is_right(question: Question, scores: list[float], metric: str) -> bool:
    """The model's answer is the likeliest candidate; for acc_norm, the likeliest per character."""
    if metric == "acc_norm":
        lengths = [max(1, len(text) - 1) for _, text in question.candidates]  # less the space
        scores = [score / length for score, length in zip(scores, lengths, strict=True)]
    return scores.index(max(scores)) == question.gold


def perplexities(subject: Subject, texts: list[str], budget: int) -> Row:
    """WikiText's, by the word and by the byte, so that any two tokenizers can be compared."""
    documents = [Question([("", detokenise(text))]) for text in texts]
    nats = -sum(score for (score,) in log_likelihoods(subject, documents, budget, "wikitext")[0])
    per_word = nats / sum(len(re.split(r"\s+", text)) for text in texts)  # before detokenising
    per_byte = nats / sum(len(text.encode()) for text in texts)
    return {
        "word_perplexity": exp(per_word),
        "byte_perplexity": exp(per_byte),
        "bits_per_byte": per_byte / math.log(2),
    }


def average(results: dict[str, Row]) -> Row:
    """Table 2's last column, over those of its eight tasks that were scored."""
    rows = [(results[name], TASKS[name].metrics[0]) for name in EIGHT if name in results]
    errors = [row[f"{metric}_stderr"] for row, metric in rows]
    return {
        "acc": statistics.fmean(row[metric] for row, metric in rows),
        "acc_stderr": None if None in errors else math.hypot(*errors) / len(rows),
        "chance": statistics.fmean(row.get("majority") or row["chance"] for row, _ in rows),
        "n": len(rows),
        "partial": any(row["partial"] for row, _ in rows),
        "missing": [name for name in EIGHT if name not in results],
    }


def mean_and_error(metric: str, values: Sequence[float]) -> Row:
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return {metric: statistics.fmean(values), f"{metric}_stderr": error}


def exp(x: float) -> float:
    return math.exp(min(x, 700))  # an untrained model's word perplexity can overflow


def score_val(subject: Subject, folder: Path, val_hash: str) -> Row:
    """The run's own validation tokens, in mixed precision if it was trained so."""
    assert isinstance(subject.net, model.GPT) and subject.run
    args, tokens, device = subject.run["args"], subject.run["tokenizer"], subject.device
    with train.autocast(device, "fp32" if args["dtype"] == "fp32" else train.native_dtype(device)):
        loss, bpb, n = train.validate(subject.net, folder, tokens, args["val_tokens"])
    return dict(loss=loss, perplexity=exp(loss), bits_per_byte=bpb, n=n, val_hash=val_hash)


# ---- Log-likelihoods
#
# A candidate's score is the sum of its tokens' log-probabilities. One pass for each would do, as in
# test_scores_equal_one_plain_pass_per_candidate. It is faster to read what they share only once:
#
#   Question: Which is wet?\nAnswer  : rain        a Fork: its stem is read into the cache,
#                                    : dry sand    and each Pass goes on from a copy of that


def windows(subject: Subject, context: str, continuation: str) -> Iterator[tuple[list[int], int]]:
    """Windows that score each continuation token once: (tokens, how many at the end to score)."""
    encode = subject.bpe.encode_ordinary  # a literal <|endoftext|> is text here
    before = encode(context.rstrip())  # whitespace at the border goes with the continuation
    new = encode(context + continuation)[len(before) :]
    tokens = (before or [subject.bpe.eot_token]) + new
    for start in range(len(tokens) - len(new), len(tokens), subject.context):
        stop = min(start + subject.context, len(tokens))
        yield tokens[max(0, stop - subject.context - 1) : stop], stop - start


class Pass(NamedTuple):
    """One row through the model, and the candidates whose tokens are read off its end."""

    inputs: tuple[int, ...]
    targets: list[tuple[int, list[int]]]  # (the candidate's number, its tokens)


class Fork(NamedTuple):
    stem: int  # how many tokens its passes have in common
    passes: list[Pass]

    @property
    def tokens(self) -> int:
        return self.stem + sum(len(p.inputs) - self.stem for p in self.passes)


def plan(subject: Subject, questions: Sequence[Question]) -> list[Fork]:
    forks, numbers = [], itertools.count()
    for question in questions:
        targets = defaultdict(list)  # one-token answers, like yes and no, share a whole pass
        for candidate in question.candidates:
            number = next(numbers)
            for tokens, n in windows(subject, *candidate):
                targets[tuple(tokens[:-1])].append((number, tokens[-n:]))
        passes = [Pass(*item) for item in targets.items()]
        # The stem ends where the passes differ, or where the first score is to be read.
        unscored = min(len(p.inputs) - len(tokens) for p in passes for _, tokens in p.targets)
        differing = (i for i in range(unscored) if len({p.inputs[i] for p in passes}) > 1)
        stem = next(differing, unscored)
        if stem and len(passes) > 1:
            forks.append(Fork(stem, passes))
        else:
            forks += [Fork(0, [p]) for p in passes]
    return sorted(forks, key=lambda fork: (fork.stem, len(fork.passes[0].inputs)))


def batches(items: list[T], key: Callable[[T], tuple[int, int]], budget: int) -> Iterator[list[T]]:
    """Runs of items, where key(item) is the length that must be evened out and the item's tokens.

    A batch ends when it has `budget` tokens, or when evening out would waste over 1/64 of that.
    """
    batch: list[T] = []
    total = waste = 0
    for item in items:
        length, tokens = key(item)
        total += tokens
        waste += abs(length - key(batch[0])[0]) if batch else 0
        if batch and (total > budget or waste > budget // 64):
            yield batch
            batch, total, waste = [], tokens, 0
        batch.append(item)
    if batch:
        yield batch


def score_forks(subject: Subject, forks: list[Fork], budget: int) -> Iterator[tuple[Tensor, ...]]:
    """For each scored token: its candidate's number, its log-probability, and if it is greedy."""
    tensor = functools.partial(torch.tensor, device=subject.device)
    stem = min(fork.stem for fork in forks)
    cache: Cache = {}
    if stem:
        subject.net.features(tensor([fork.passes[0].inputs[:stem] for fork in forks]), cache)
    tails = [(p.inputs[stem:], p.targets, i) for i, fork in enumerate(forks) for p in fork.passes]
    tails.sort(key=lambda tail: -len(tail[0]))
    for batch in batches(tails, lambda tail: (len(tail[0]), len(tail[0])), budget):
        inputs, targets, stem_rows = zip(*batch, strict=True)
        # Padding goes only on the right, where no causal model sees it, whatever its backbone.
        padded = tensor([tokens + (0,) * (len(inputs[0]) - len(tokens)) for tokens in inputs])
        stems = model.select_rows(cache, tensor(stem_rows)) if stem else None
        features = subject.net.features(padded, stems)
        scored = [
            (row, position, token, number)
            for row in range(len(batch))
            for number, tokens in targets[row]
            for position, token in enumerate(tokens, len(inputs[row]) - len(tokens))
        ]
        rows, positions, wanted, numbers = tensor(scored).T
        yield numbers, *model.log_probs(subject.net, features[rows, positions], wanted)


@torch.no_grad()
def log_likelihoods(
    subject: Subject, questions: Sequence[Question], budget: int = 2048, label: str = ""
) -> tuple[list[list[float]], list[list[bool]]]:
    """For each question's candidates: log p(continuation | context), and whether it is greedy."""
    sizes = [len(question.candidates) for question in questions]
    totals, misses = torch.zeros(2, sum(sizes), dtype=torch.float64)
    forks = plan(subject, questions)
    advance = progress(label, sum(fork.tokens for fork in forks))
    for batch in batches(forks, lambda fork: (fork.stem, fork.tokens), budget):
        for candidate, score, is_greedy in score_forks(subject, batch, budget):
            totals.index_add_(0, candidate.cpu(), score.cpu().double())
            misses.index_add_(0, candidate.cpu(), (~is_greedy).cpu().double())
        advance(sum(fork.tokens for fork in batch))
    scores = [part.tolist() for part in totals.split(sizes)]
    return scores, [(part == 0).tolist() for part in misses.split(sizes)]


# ---- Needle in a haystack (appendix A; Hsieh et al., RULER, arXiv 2404.06654)

# name: (prose or noise, the kind of value, needles)
NIAH = {
    "S-NIAH-1": (False, "number", 1),
    "S-NIAH-2": (True, "number", 1),
    "S-NIAH-3": (True, "uuid", 1),
    "MQ-NIAH": (True, "number", 4),
}
ANSWER_TOKENS = 128
NOISE = "The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again."
# OURS: RULER draws its keys from the longer lists of the wonderwords package.
ADJECTIVES = """amber bitter brave calm clever damp eager faint fierce gentle hollow humble jolly
    lively mellow narrow odd pale quiet rapid rough shy silent solid steep vast wild""".split()
NOUNS = """anchor basket bridge candle castle desert engine falcon garden hammer island kettle
    ladder meadow mirror orchard pencil rabbit river saddle temple tunnel valley wagon""".split()


def niah_question(kind: str, keys: list[str]) -> tuple[str, str]:
    """RULER's words before and after the haystack."""
    if len(keys) == 1:
        opening, ask, verb, query = f"A special magic {kind} is", "is the", "is", keys[0]
    else:
        kind += "s"
        opening, ask, verb = f"Some special magic {kind} are", "are all the", "are"
        query = f"{', '.join(keys[:-1])}, and {keys[-1]}"
    wanted = f"special magic {kind} for {query} mentioned in the provided text"
    return (
        f"{opening} hidden within the following text. Make sure to memorize it. "
        f"I will quiz you about the {kind} afterwards.",
        f"What {ask} {wanted}? The {wanted} {verb}",
    )


def niah_prompt(
    task: str, length: int, bpe: tiktoken.Encoding, prose: list[str], rng: random.Random
) -> tuple[str, list[str]]:
    """The longest prompt that leaves room for the answer in `length`, and the values it hides."""
    in_prose, kind, count = NIAH[task]
    keys = rng.sample([f"{adjective}-{noun}" for adjective in ADJECTIVES for noun in NOUNS], count)
    values = [str(rng.randint(1_000_000, 9_999_999)) for _ in keys]
    if kind == "uuid":
        values = [str(uuid.UUID(int=rng.getrandbits(128), version=4)) for _ in keys]
    needles = [
        f"One of the special magic {kind}s for {key} is: {value}."
        for key, value in zip(keys, values, strict=True)
    ]
    depths = [i / 39 for i in rng.sample(range(40), count)] if in_prose else [rng.random()]
    rng.shuffle(keys)
    opening, question = niah_question(kind, keys)

    def prompt(size: int) -> str:  # with `size` words of prose, or lines of noise
        if in_prose:  # OURS: a sentence ends at . ? or !, where RULER asks NLTK
            words = " ".join(itertools.islice(itertools.cycle(prose), size))
            parts = re.split(r"(?<=[.?!]) ", words)
        else:
            parts = [NOISE] * size
        total = len(parts)
        for depth, needle in sorted(zip(depths, needles, strict=True), reverse=True):
            parts.insert(int(depth * total), needle)
        return "\n".join([opening, (" " if in_prose else "\n").join(parts), question])

    def tokens_needed(size: int) -> int:
        return len(bpe.encode_ordinary(prompt(size))) + ANSWER_TOKENS

    sizes = range(length if in_prose else length // 16)  # a word is 1 token or more, a line 16
    size = bisect.bisect_right(sizes, length, key=tokens_needed) - 1
    if size < 0:
        raise ValueError(f"{task} needs --lengths of {tokens_needed(0)} or more for this tokenizer")
    return prompt(size), values


def greedy_answers(subject: Subject, budget: int, prompts: list[str], label: str) -> list[str]:
    by_length = defaultdict(list)  # rows of one length need no padding
    for i, prompt in enumerate(prompts):
        tokens = subject.bpe.encode_ordinary(prompt)
        by_length[len(tokens)].append((i, tokens))
    answers: dict[int, str] = {}
    advance = progress(label, len(prompts))
    for length, group in by_length.items():
        rows = max(1, 2 * budget // length)
        for batch in (group[i : i + rows] for i in range(0, len(group), rows)):
            inputs = torch.tensor([tokens for _, tokens in batch], device=subject.device)
            outputs = model.generate(subject.net, inputs, ANSWER_TOKENS).tolist()
            answers |= {
                i: subject.bpe.decode(out) for (i, _), out in zip(batch, outputs, strict=True)
            }
            advance(len(batch))
    return [answers[i] for i in range(len(prompts))]


def score_niah(
    answer: Callable[[list[str], str], list[str]],
    bpe: tiktoken.Encoding,
    prose: list[str],
    lengths: Sequence[int],
    n: int,
) -> Iterator[Row]:
    """Each cell of Table 3, out of 100: the share of hidden values that appear in the answer."""
    for task, length in itertools.product(NIAH, lengths):
        rng, label = random.Random(42), f"{task}@{length}"
        say(f"  {label}")
        cases = [niah_prompt(task, length, bpe, prose, rng) for _ in range(n)]
        answers = answer([prompt for prompt, _ in cases], label)
        found = [
            100 * statistics.fmean(value in text.lower() for value in values)
            for (_, values), text in zip(cases, answers, strict=True)
        ]
        yield mean_and_error(label, found)


# ---- Loading a model: a run of ours, or GPT-2


def is_gpt2(name: str) -> bool:
    return name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")


def load(name: str, device: torch.device, dtype: str = "fp32") -> Subject:
    if is_gpt2(name):
        bpe = prepare_data.tokenizer(prepare_data.vocabulary(50257))
        return Subject(GPT2(name, device, dtype), bpe, 1024, device)
    run = train.load_checkpoint(Path(name))
    gpt = model.GPT(model.Config(**run["config"]))
    gpt.load_state_dict(run.pop("model"))
    del run["optimizers"]
    if run["step"] < run["args"]["steps"]:
        say(f"note: {name} is unfinished, at step {run['step']} of {run['args']['steps']}")
    bpe = prepare_data.tokenizer(run["tokenizer"])
    return Subject(gpt.to(device), bpe, gpt.config.context, device, run)


class GPT2(nn.Module):
    """Pretrained GPT-2 behind model.GPT's interface, so that one piece of code scores both."""

    def __init__(self, name: str, device: torch.device, dtype: str) -> None:
        super().__init__()
        try:
            import transformers
        except ImportError:
            raise ValueError(f"{name} needs the gpt2 extra: pip install transformers") from None
        transformers.logging.disable_progress_bar()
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


# ---- The tasks' files

AI2 = "https://storage.googleapis.com/ai2-mosaic/public/"
ROWS_API = "https://datasets-server.huggingface.co/rows"
# file: (URL, its SHA-256, and the folder inside it if it is a zip)
# fmt: off
SIQA_ZIP = (AI2 + "socialiqa/socialiqa-train-dev.zip",
    "ee073914a0fc33265cfbcfc50ec20df9b2e07809c3f420f599138d1f394ef5c3", "socialiqa-train-dev")
DOWNLOADS = {
    "wikitext-2-raw/wiki.test.raw": (
        "https://huggingface.co/datasets/ggml-org/ci/resolve/main/wikitext-2-raw-v1.zip",
        "ef7edb566e3e2b2d31b29c1fdb0c89a4cc683597484c3dc2517919c615435a11", "wikitext-2-raw"),
    "lambada/lambada_test.jsonl": (
        "https://openaipublic.blob.core.windows.net/gpt-2/data/lambada_test.jsonl",
        "4aa8d02cd17c719165fc8a7887fddd641f43fcafa4b1c806ca8abc31fabdb226", ""),
    "piqa/valid.jsonl": ("https://yonatanbisk.com/piqa/data/valid.jsonl",
        "93503cc97c679e459b065c3d13e848282e44b2a25213985bed3e5d458abef72d", ""),
    "piqa/valid-labels.lst": ("https://yonatanbisk.com/piqa/data/valid-labels.lst",
        "b4192dc3a2a0363d9d60ccf79800cbbe2f32ebb17726efdde6970e0b8131bceb", ""),
    "winogrande/dev.jsonl": (AI2 + "winogrande/winogrande_1.1.zip",
        "3619ab104d8be2977b25c90ff420cb42d491707dcc75362a1e5d22bc082b7318", "winogrande_1.1"),
    "siqa/dev.jsonl": SIQA_ZIP,
    "siqa/dev-labels.lst": SIQA_ZIP,
    "boolq/val.jsonl": ("https://dl.fbaipublicfiles.com/glue/superglue/data/v2/BoolQ.zip",
        "853fbe7922f70c59629f06a39e8d9ca440c3d740e760fd3b87a5ddf3dcba2436", "BoolQ"),
}
# fmt: on
# These exist only as parquet, which the Hub's rows API serves as JSON: (dataset, config, split)
HUB_ROWS = {
    "hellaswag/hellaswag_val.jsonl": ("Rowan/hellaswag", "default", "validation"),
    "arc/ARC-Easy-Test.jsonl": ("allenai/ai2_arc", "ARC-Easy", "test"),
    "arc/ARC-Challenge-Test.jsonl": ("allenai/ai2_arc", "ARC-Challenge", "test"),
}


def hub_rows(dataset: str, config: str, split: str, rows: int) -> Iterator[bytes]:
    """JSON lines. Pages are cached one by one, so a throttled download goes on next time."""
    for offset in range(0, rows, 100):
        query = urlencode(dict(dataset=dataset, config=config, split=split, offset=offset))
        page = prepare_data.cache_dir() / "pages" / f"{dataset}-{config}-{offset}.jsonl"
        if not page.exists():
            say(f"downloading {dataset} {config}: row {offset} of {rows}")
            body = b"".join(prepare_data.fetch(f"{ROWS_API}?{query}&length=100"))
            try:
                records = [item["row"] for item in json.loads(body)["rows"]]
            except (ValueError, KeyError, TypeError):
                records = []
            if len(records) != min(100, rows - offset):
                raise OSError(f"{ROWS_API} did not send the rows of {dataset} from {offset}")
            prepare_data.write_whole(page, (json.dumps(r).encode() + b"\n" for r in records))
        yield page.read_bytes()


def locate(file: str, rows: int, data_dir: Path | None) -> Path:
    """A file under --data-dir, or else in the cache, where it is downloaded on first use."""
    path = (data_dir or prepare_data.cache_dir()) / file
    if path.exists():
        return path
    if data_dir:
        # A part of a set may stand in for it, such as hellaswag_val_activitynet.jsonl.
        subsets = list(path.parent.glob(f"{path.stem}_*{path.suffix}"))
        if len(subsets) != 1:
            raise ValueError(f"{path} is missing")
        return subsets[0]
    if file in HUB_ROWS:
        prepare_data.write_whole(path, hub_rows(*HUB_ROWS[file], rows))
        return path
    url, sha256, folder = DOWNLOADS[file]
    source = prepare_data.download(url, sha256)
    member = zipfile.Path(source, f"{folder}/{path.name}") if folder else source
    prepare_data.write_whole(path, [member.read_bytes()])
    return path


def read_text(path: Path) -> str:
    return "".join(prepare_data.file_text(path))


def lines_of(path: Path) -> list[tuple[str, str]]:
    """Each line that is not blank, after its place, for error messages."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return [(f"{path}, line {number}", line) for number, line in lines if line.strip()]


def read_task(name: str, data_dir: Path | None) -> list[Question]:
    task = TASKS[name]
    path, *label_files = (locate(file, task.rows, data_dir) for file in task.files)
    if not task.question:
        return [Question([("", document)]) for document in wikitext_documents(read_text(path))]
    lines = lines_of(path)
    labels = lines_of(label_files[0]) if label_files else []
    if labels and len(labels) != len(lines):
        raise ValueError(f"{path} has {len(lines)} rows, {label_files[0]} has {len(labels)}")
    questions = []
    for i, (place, line) in enumerate(lines):
        try:
            row = {key: value for key, value in json.loads(line).items() if value is not None}
            if labels:
                label_place, row["label"] = labels[i]
                place += f" and {label_place}"
            question = task.question(row)
            if question.gold not in range(len(question.candidates)):
                raise ValueError("the label is not one of the answers")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"no field {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{place}: {cause}") from None
        questions.append(question)
    return questions


def find_val(run: Row, moved_to: Path | None) -> tuple[Path, str]:
    """The token folder that a run was trained on, and the hash of its validation set."""
    folder = moved_to or Path(run["args"]["data"])
    meta = prepare_data.load_meta(folder) if folder.is_dir() else {}
    if meta.get("data_hash") != run["data_hash"]:
        raise OSError(f"the run's tokens are not in {folder}: give their folder as --val-data")
    return folder, meta["val_hash"]


# ---- What it prints

SHOWN = "loss", "perplexity", "bits_per_byte", "acc"


def progress(label: str, total: int) -> Callable[[int], None]:
    began = shown = time.monotonic()
    done = 0

    def advance(amount: int) -> None:
        nonlocal shown, done
        done += amount
        if time.monotonic() > shown + 10:
            shown = time.monotonic()
            say(f"  {label}: {done / total:.0%}, {(shown - began) * (total / done - 1):.0f} s left")

    return advance


def cell(row: Row, metric: str, minus: Row | None = None) -> str:
    """A score with its standard error, or its difference from another run's."""
    scale = 100 if metric.startswith("acc") else 1
    digits = 4 if metric in ("loss", "bits_per_byte") else 2
    if metric not in row or (minus is not None and metric not in minus):
        return "-"
    if minus:
        if row.get("val_hash") != minus.get("val_hash"):
            return "other data"
        return f"{scale * (row[metric] - minus[metric]):+.{digits}f}"
    text = f"{scale * row[metric]:.{digits}f}"
    if (error := row.get(f"{metric}_stderr")) is not None:
        text += f" +-{scale * error:.2f}"
    if "@" in metric and int(metric.split("@")[1]) in row["beyond_context"]:
        text += " (beyond context)"
    return text


def notes(row: Row, metric: str) -> str:
    levels = ["chance", "majority"] if metric.startswith("acc") else []
    found = [f"{level} {100 * row[level]:.1f}" for level in levels if level in row]
    if row.get("partial"):
        found.append("partial")
    if row.get("missing"):
        found.append(f"lacks {', '.join(row['missing'])}")
    return "; ".join(found)


def table(runs: dict[str, dict[str, Row]]) -> str:
    """A line per score and a column per run, each later run with its difference from the first."""
    first, *others = runs
    lines = [["task", "metric", first, *(x for run in others for x in (run, "diff")), "n", ""]]
    for task in dict.fromkeys(task for results in runs.values() for task in results):
        rows = [results.get(task, {}) for results in runs.values()]
        base, *rest = rows
        known = next(filter(None, rows))
        scores = [key for key in known if key in SHOWN or re.search(r"@\d+$", key)]
        for metric in TASKS[task].metrics if task in TASKS else scores:
            cells = [task, metric, cell(base, metric)]
            for row in rest:
                cells += [cell(row, metric), cell(row, metric, minus=base)]
            lines.append([*cells, str(known["n"]), notes(known, metric)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


# ---- The command


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    names = ["val", *TASKS, "niah"]

    def lengths(text: str) -> list[int]:
        return [train.positive(item) for item in text.split(",")]

    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, description="Score trained models.")
    add = parser.add_argument
    add("runs", nargs="+", help="run folders, or gpt2, gpt2-medium, gpt2-large, gpt2-xl")
    add("--tasks", help=f"some of {','.join(names)} (default: all but niah)")
    add("--data-dir", type=Path, help="a folder with the tasks' files (default: download them)")
    add("--val-data", type=Path, help="the run's token folder, if it has moved")
    add("--limit", type=train.positive, help="the first N rows of each task, or N needle prompts")
    add("--json", type=Path, help="write the scores to this file too")
    add("--sample", metavar="PROMPT", help="continue this text (and score only what --tasks names)")
    add("--lengths", type=lengths, default="4096,8192,16384", help="for niah, with commas")
    add("--haystack", type=Path, help="a text file for niah (default: WikiText)")
    add("--batch-tokens", type=train.positive, help="lower it to save memory; scores stay the same")
    add("--device", help="default: cuda, mps or cpu, whichever is there")
    add("--dtype", choices=train.DTYPES, default="fp32", help="default: fp32")
    args = parser.parse_args(argv)
    default = [] if args.sample is not None else names[:-1]
    args.tasks = [task.strip() for task in args.tasks.split(",")] if args.tasks else default
    if unknown := [task for task in args.tasks if task not in names]:
        parser.error(f"no task {unknown[0]!r}: choose from {','.join(names)}")
    if all(map(is_gpt2, args.runs)) and args.tasks == ["val"]:
        parser.error("GPT-2 has no validation set of its own: choose other --tasks")
    if any(map(is_gpt2, args.runs)) and "niah" in args.tasks and max(args.lengths) > 1024:
        parser.error("GPT-2 has only 1024 positions: try --lengths 512,1024")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json {args.json} must name a file in a folder that exists")
    return args


def evaluate(args: argparse.Namespace, runs: dict[str, dict[str, Row]]) -> list[str]:
    """Check all input, then fill `runs` with scores. Returns what could not be scored."""
    device = train.pick_device(args.device)
    budget = args.batch_tokens or (2048 if device.type == "cpu" else 16384)
    failures: list[str] = []

    def attempt(what: str, read: Callable[..., T], *inputs: Any) -> T | None:
        try:
            return read(*inputs)
        except OSError as error:  # a dead host must not cost the other tasks
            failures.append(what)
            say(f"skipping {what}: {error}")
            return None

    def read_prose() -> list[str]:  # OURS: RULER's essays are under copyright
        if args.haystack:
            return read_text(args.haystack).split()
        return detokenise(read_text(locate(TASKS["wikitext"].files[0], 0, args.data_dir))).split()

    subjects = {name: load(name, device, args.dtype) for name in args.runs}
    tasks = {n: attempt(n, read_task, n, args.data_dir) for n in TASKS if n in args.tasks}
    own = {name: s.run for name, s in subjects.items() if s.run and "val" in args.tasks}
    vals = {name: attempt("val", find_val, run, args.val_data) for name, run in own.items()}
    prose = attempt("niah", read_prose) if "niah" in args.tasks else None
    for subject, task in itertools.product(subjects.values(), NIAH if prose else ()):
        # This raises now, not after the other tasks, if a length is too short.
        niah_prompt(task, min(args.lengths), subject.bpe, prose or [], random.Random(0))

    for name, subject in subjects.items():
        results = runs[name] = {}
        if val := vals.get(name):
            results["val"] = score_val(subject, *val)
        with train.autocast(device, args.dtype):
            for task, questions in tasks.items():
                if questions:
                    say(f"{name}: {task}")
                    results[task] = score_task(subject, task, questions[: args.limit], budget)
            if results.keys() & EIGHT:
                results["average"] = average(results)
            if prose:
                answer = functools.partial(greedy_answers, subject, budget)
                n, beyond = args.limit or 500, [x for x in args.lengths if x > subject.context]
                results["niah"] = {"n": n, "beyond_context": beyond}
                for score in score_niah(answer, subject.bpe, prose, args.lengths, n):
                    results["niah"] |= score
            if args.sample is not None:
                say(f"{name}:")
                train.show_sample(subject.net, subject.bpe, args.sample, subject.context, device)
    return failures


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    runs: dict[str, dict[str, Row]] = {}
    with train.one_line_errors("--batch-tokens"):
        try:
            failures = evaluate(args, runs)
        finally:  # what is finished survives Ctrl-C, or running out of memory
            if any(runs.values()):
                say(table(runs))
                if args.json:
                    scores = runs if len(args.runs) > 1 else runs[args.runs[0]]
                    prepare_data.write_whole(args.json, [json.dumps(scores, indent=1).encode()])
        if failures:
            sys.exit(f"error: not scored: {', '.join(failures)}")


if __name__ == "__main__":
    main()
