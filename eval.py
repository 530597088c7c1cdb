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
from typing import Any, NamedTuple

import tiktoken
import torch

import model
import prepare_data
from taper import UserError
from tapered_lm import checkpoints, eval_flags
from tapered_lm.batching import Subject, Window, greedy_answers, scored_features
from tapered_lm.console import command, say
from tapered_lm.files import write_json
from tapered_lm.machine import autocast, native_dtype, pick_device
from tapered_lm.pretrained import GPT2, is_gpt2
from tapered_lm.sampling import show_sample
from tapered_lm.scores import Row, table
from tapered_lm.task_files import locate, read_questions
from tapered_lm.text import read_text
from tapered_lm.tokens import TokenFolder, is_token_folder
from tapered_lm.validation import validate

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


def score_val(subject: Subject, data: TokenFolder) -> Row:
    """The run's own validation tokens, in mixed precision if it was trained so."""
    assert isinstance(subject.net, model.GPT) and subject.run
    args = subject.run["args"]
    dtype = "fp32" if args["dtype"] == "fp32" else native_dtype(subject.device)
    loss, bpb, n = validate(subject.net, data, args["val_tokens"], dtype)
    val_hash = data.meta["val_hash"]
    return dict(loss=loss, perplexity=exp(loss), bits_per_byte=bpb, n=n, val_hash=val_hash)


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
        raise UserError(f"{task} needs --lengths of {tokens_needed(0)} or more for this tokenizer")
    return prompt(size), values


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


# ---- The command


def load(name: str, device: torch.device, dtype: str = "fp32") -> Subject:
    """A run of ours, or GPT-2."""
    if is_gpt2(name):
        return Subject(GPT2(name, device, dtype), prepare_data.gpt2(), 1024, device)
    run = checkpoints.load(Path(name))
    del run["optimizers"]
    if run["step"] < run["args"]["steps"]:
        say(f"note: {name} is unfinished, at step {run['step']} of {run['args']['steps']}")
    gpt, bpe = checkpoints.trained_model(run), prepare_data.tokenizer(run["tokenizer"])
    return Subject(gpt.to(device).eval(), bpe, gpt.config.context, device, run)


def read_task(name: str, data_dir: Path | None) -> list[Question]:
    task = TASKS[name]
    paths = [locate(file, task.rows, data_dir) for file in task.files]
    if task.question:
        return read_questions(paths, task.question)
    return [Question([("", document)]) for document in wikitext_documents(read_text(paths[0]))]


def find_val(run: Row, moved_to: Path | None) -> TokenFolder:
    folder = moved_to or Path(run["args"]["data"])
    if is_token_folder(folder) and (data := TokenFolder(folder)).hash == run["data_hash"]:
        return data
    raise OSError(f"the run's tokens are not in {folder}: give their folder as --val-data")


def evaluate(args: argparse.Namespace, runs: dict[str, dict[str, Row]]) -> list[str]:
    """Check all input, then fill `runs` with scores. Returns what could not be scored."""
    device = pick_device(args.device)
    budget = args.batch_tokens or (2048 if device.type == "cpu" else 16384)
    failures: list[str] = []

    def attempt(what: str, read: Callable[..., Any], *inputs: Any) -> Any:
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
            results["val"] = score_val(subject, val)
        with autocast(device, args.dtype):
            for task, questions in tasks.items():
                if questions:
                    say(f"{name}: {task}")
                    results[task] = score_task(subject, task, questions[: args.limit], budget)
            if results.keys() & EIGHT:
                results["average"] = average(results)
            if prose:
                answer = functools.partial(greedy_answers, subject, budget, ANSWER_TOKENS)
                n, beyond = args.limit or 500, [x for x in args.lengths if x > subject.context]
                results["niah"] = {"n": n, "beyond_context": beyond}
                for score in score_niah(answer, subject.bpe, prose, args.lengths, n):
                    results["niah"] |= score
            if args.sample is not None:
                say(f"{name}:")
                show_sample(subject.net, subject.bpe, args.sample, subject.context, device)
    return failures


@command(memory_flag="--batch-tokens, which does not change the scores")
def main(argv: Sequence[str] | None = None) -> None:
    args = eval_flags.parse(argv, TASKS)
    runs: dict[str, dict[str, Row]] = {}
    try:
        failures = evaluate(args, runs)
    finally:  # what is finished survives Ctrl-C, or running out of memory
        if any(runs.values()):
            if args.json:
                write_json(args.json, runs if len(args.runs) > 1 else runs[args.runs[0]])
            say(table(runs, TASKS))
    if failures:
        raise UserError(f"not scored: {', '.join(failures)}")


if __name__ == "__main__":
    main()
