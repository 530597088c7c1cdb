"""The paper's evaluation: perplexity and eight tasks (Table 2), retrieval (Table 3), sampling.

    python eval.py runs/uniform runs/cosine
    python eval.py runs/cosine --tasks niah
    python eval.py gpt2

Prompts and scoring follow lm-evaluation-harness, zero-shot; retrieval follows RULER.
"""

import argparse
import bisect
import functools
import itertools
import math
import random
import re
import statistics
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import tiktoken
import torch

import model
import prepare_data
from taper import UserError
from tapered_lm import checkpoints, eval_flags
from tapered_lm.batching import Row, Subject, Window, greedy_answers, scored_features
from tapered_lm.console import command, say
from tapered_lm.machine import autocast, pick_device
from tapered_lm.pretrained import GPT2, is_gpt2
from tapered_lm.records import documents
from tapered_lm.sampling import show_sample
from tapered_lm.scores import Score, Scoreboard, scoreboard
from tapered_lm.task_files import Inputs, locate, read_questions
from tapered_lm.text import beginning, read_text
from tapered_lm.val_sets import ValSets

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
    question: Callable[[Row], Question] | None = None  # WikiText has none: it is only read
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
EIGHT = "lambada piqa hellaswag winogrande arc_easy arc_challenge siqa boolq".split()


# ---- Log-likelihoods: a candidate's score is the sum of its tokens' log-probabilities


def windows(subject: Subject, context: str, continuation: str) -> Iterator[Window]:
    """Windows that score each continuation token once: (tokens, how many at the end to score)."""
    encode = subject.bpe.encode_ordinary  # a literal <|endoftext|> is text here
    before = encode(context.rstrip())  # whitespace at the border goes with the continuation
    new = encode(context + continuation)[len(before) :]
    tokens = (before or [subject.bpe.eot_token]) + new
    for start in range(len(tokens) - len(new), len(tokens), subject.context):
        stop = min(start + subject.context, len(tokens))
        yield tokens[max(0, stop - subject.context - 1) : stop], stop - start


def bytes_seen(subject: Subject, context: str, continuation: str) -> float:
    """How much of a context that does not fit is left before its continuation. Else infinity."""
    if len((context + continuation).encode()) > subject.context:
        tokens, n = next(windows(subject, context, continuation))
        if len(tokens) - n < len(subject.bpe.encode_ordinary(context.rstrip())):
            return len(subject.bpe.decode_bytes(tokens[:-n]))
    return math.inf


@torch.no_grad()
def log_likelihoods(
    subject: Subject, questions: Sequence[Question], budget: int = 2048, label: str = ""
) -> tuple[list[list[float]], list[list[bool]]]:
    """For each question's candidates: log p(continuation | context), and whether it is greedy."""
    sizes = [len(question.candidates) for question in questions]
    totals, misses = torch.zeros(2, sum(sizes), dtype=torch.float64)
    requests = ([windows(subject, *pair) for pair in q.candidates] for q in questions)
    # As if each window went through the model alone. Batching them is only for speed.
    for candidate, features, tokens in scored_features(subject, requests, budget, label):
        log_p, is_greedy = model.log_probs(subject.net, features, tokens)
        totals.index_add_(0, candidate, log_p.cpu().double())
        misses.index_add_(0, candidate, (~is_greedy).cpu().double())
    scores = [part.tolist() for part in totals.split(sizes)]
    return scores, [(part == 0).tolist() for part in misses.split(sizes)]


# ---- Metrics


def score_task(subject: Subject, name: str, questions: list[Question], budget: int) -> Score:
    score = Score(n=len(questions), partial=len(questions) != TASKS[name].rows)
    if name == "wikitext":
        return perplexities(score, subject, [q.candidates[0][1] for q in questions], budget)
    seen = [min(bytes_seen(subject, *pair) for pair in q.candidates) for q in questions]
    score["cut"] = statistics.fmean(n < math.inf for n in seen)
    score["blind"] = statistics.fmean(n < 16 for n in seen)  # little more than "Answer:"
    if score["blind"] > 0.05:  # OURS: whatever this would measure, it is not the task
        return score
    log_ps, greedy = log_likelihoods(subject, questions, budget, name)
    if name == "lambada":  # there is nothing to choose from: the model must produce the word
        score.add("acc", [is_greedy for (is_greedy,) in greedy])
        score.add("perplexity", [-log_p for (log_p,) in log_ps], exp=True)
        score["chance"] = 0.0
        return score
    for metric in TASKS[name].metrics:
        score.add(metric, [is_right(*pair, metric) for pair in zip(questions, log_ps, strict=True)])
    if name == "boolq":  # always giving the commoner answer beats guessing
        yes = statistics.fmean(question.gold for question in questions)
        score["majority"] = max(yes, 1 - yes)
    else:
        score["chance"] = statistics.fmean(1 / len(q.candidates) for q in questions)
    return score


def is_right(question: Question, scores: list[float], metric: str) -> bool:
    """The model's answer is the likeliest candidate; for acc_norm, the likeliest per character."""
    if metric == "acc_norm":
        lengths = [max(1, len(text) - 1) for _, text in question.candidates]  # less the space
        scores = [score / length for score, length in zip(scores, lengths, strict=True)]
    return scores.index(max(scores)) == question.gold


def perplexities(score: Score, subject: Subject, texts: list[str], budget: int) -> Score:
    """WikiText's, by the word and by the byte, so that any two tokenizers can be compared."""
    documents = [Question([("", detokenise(text))]) for text in texts]
    nats = [-log_p for (log_p,) in log_likelihoods(subject, documents, budget, "wikitext")[0]]
    words = [len(re.split(r"\s+", text)) for text in texts]  # counted before detokenising
    n_bytes = [len(text.encode()) for text in texts]
    score.add("word_perplexity", nats, per=words, exp=True)  # exp(sum of nats / sum of words)
    score.add("byte_perplexity", nats, per=n_bytes, exp=True)
    score.add("bits_per_byte", [x / math.log(2) for x in nats], per=n_bytes)
    return score


def average(results: dict[str, Score]) -> Score | None:
    """Table 2's last column, over those of its eight tasks that were scored."""
    metrics = {name: TASKS[name].metrics[0] for name in EIGHT}
    rows = [(results[name], m) for name, m in metrics.items() if m in results.get(name, ())]
    if not rows:
        return None
    missing = [name for name, m in metrics.items() if m not in results.get(name, ())]
    score = Score(missing, n=len(rows), missing=missing, partial=any(r["partial"] for r, _ in rows))
    score["chance"] = statistics.fmean(row.get("majority") or row["chance"] for row, _ in rows)
    terms = [row.terms[metric][0] / len(rows) for row, metric in rows]  # for the standard error
    score.record("acc", statistics.fmean(row[metric] for row, metric in rows), terms)
    return score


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
PIECE = re.compile(r"\S{1,24} |\S")
SENTENCE = re.compile(r".+?(?:[.?!\u061f\u0964] |[\u3002\uff01\uff1f] ?|$)")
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

    # Words; and single characters, where a script has no spaces.
    pieces = (m[0] for word in itertools.cycle(prose) for m in PIECE.finditer(f"{word} "))
    hay = list(itertools.islice(pieces, length)) if in_prose else [f"{NOISE}\n"] * (length // 16)

    def prompt(size: int) -> str:  # with that much of the hay
        parts = hay[:size]
        # OURS: a sentence ends at its mark, where RULER asks NLTK. With no marks, any gap will do.
        if in_prose and len(sentences := SENTENCE.findall("".join(parts))) > 2:
            parts = sentences
        total = len(parts)
        for depth, needle in sorted(zip(depths, needles, strict=True), reverse=True):
            parts.insert(int(depth * total), needle + (" " if in_prose else "\n"))
        return "\n".join([opening, "".join(parts).rstrip(), question])

    def tokens_needed(size: int) -> int:
        return len(bpe.encode_ordinary(prompt(size))) + ANSWER_TOKENS

    size = bisect.bisect_right(range(len(hay)), length, key=tokens_needed) - 1
    if size < 0:
        raise UserError(f"{task} needs --lengths of {tokens_needed(0)} or more for this tokenizer")
    return prompt(size), values


def score_niah(
    answer: Callable[[list[str], str], list[str]],
    bpe: tiktoken.Encoding,
    prose: list[str],
    lengths: Sequence[int],
    n: int,
) -> Iterator[Score]:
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
        score = Score()
        score.add(label, found)
        yield score


# ---- The command


def load(name: str, device: torch.device, dtype: str = "fp32") -> Subject:
    """A run of ours, or GPT-2."""
    if is_gpt2(name):
        return Subject(GPT2(name, device, dtype), prepare_data.gpt2(), 1024, device)
    run = checkpoints.load(Path(name))
    if run.pop("optimizers", None) and run["step"] < run["args"]["steps"]:
        say(f"note: {name} is unfinished, at step {run['step']} of {run['args']['steps']}")
    gpt, bpe = checkpoints.trained_model(run), prepare_data.tokenizer(run["tokenizer"])
    return Subject(gpt.to(device).eval(), bpe, gpt.config.context, device, run)


def read_task(name: str, data_dir: Path | None) -> list[Question]:
    task = TASKS[name]
    paths = [locate(file, task.rows, data_dir) for file in task.files]
    if task.question:
        return read_questions(paths, task.question)
    return [Question([("", document)]) for document in wikitext_documents(read_text(paths[0]))]


def read_prose(args: argparse.Namespace) -> list[str]:
    """The haystack. OURS: RULER's essays are under copyright."""
    if args.haystack:
        return beginning(documents(args.haystack), 32 * max(args.lengths)).split()
    return detokenise(read_text(locate(TASKS["wikitext"].files[0], 0, args.data_dir))).split()


def evaluate(args: argparse.Namespace, board: Scoreboard, inputs: Inputs) -> None:
    device = pick_device(args.device)
    budget = args.batch_tokens or (2048 if device.type == "cpu" else 16384)

    # Read and check everything before the first score.
    subjects = {name: load(name, device, args.dtype) for name in args.runs}
    tasks = {t: inputs.read(t, read_task, t, args.data_dir) for t in TASKS}
    sets = ValSets(subjects.values(), args.val_data, inputs.scratch, prepare_data)
    vals = {name: inputs.read("val", sets.find, s) for name, s in subjects.items() if s.run}
    prose = inputs.read("niah", read_prose, args)
    for subject, task in itertools.product(subjects.values(), NIAH if prose else ()):
        niah_prompt(task, min(args.lengths), subject.bpe, prose, random.Random(0))  # long enough?

    for name, subject in subjects.items():
        if val := vals.get(name):
            board.store(name, "val", val.score(subject))
        with autocast(device, args.dtype):
            for task, questions in tasks.items():
                if questions:
                    say(f"{name}: {task}")
                    board.store(
                        name, task, score_task(subject, task, questions[: args.limit], budget)
                    )
            if mean := average(board.runs[name]):
                board.store(name, "average", mean)
            if prose:
                answer = functools.partial(greedy_answers, subject, budget, ANSWER_TOKENS)
                beyond = [length for length in args.lengths if length > subject.context]
                niah = Score(subject.bpe.n_vocab, n=args.limit or 500, beyond_context=beyond)
                for cell in score_niah(answer, subject.bpe, prose, args.lengths, niah["n"]):
                    niah.include(cell)
                    board.store(name, "niah", niah)
            samples = 0 if args.sample is None else args.samples
            for seed in range(args.seed, args.seed + samples):
                say(f"{name}:" if args.samples == 1 else f"{name}, seed {seed}:")
                show_sample(subject, args.sample, args.tokens, args.temperature, args.top_k, seed)


@command(memory_flag="--batch-tokens, which does not change the scores, or else --lengths")
def main(argv: Sequence[str] | None = None) -> None:
    args = eval_flags.parse(argv, TASKS)
    with scoreboard(args.runs, args.json, TASKS) as board, Inputs(args.tasks) as inputs:
        evaluate(args, board, inputs)


if __name__ == "__main__":
    main()
