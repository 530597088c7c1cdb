"""The flags of eval.py."""

import argparse
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from tapered_lm.console import Parser, between
from tapered_lm.files import scores_file
from tapered_lm.machine import DTYPES
from tapered_lm.pretrained import is_gpt2
from tapered_lm.settings import MAX_CONTEXT


def parse(argv: Sequence[str] | None, tasks: Iterable[str]) -> argparse.Namespace:
    names = ["val", *tasks, "niah"]

    def lengths(text: str) -> list[int]:
        return [between(1, MAX_CONTEXT)(item) for item in text.split(",")]

    parser = Parser("Score trained models.")
    add = parser.add_argument
    add(
        "runs",
        nargs="+",
        help="run folders or checkpoints, or gpt2, gpt2-medium, gpt2-large, gpt2-xl",
    )
    add("--tasks", help=f"some of {','.join(names)} (default: all but niah)")
    add("--data-dir", type=Path, help="a folder with the tasks' files (default: download them)")
    add("--val-data", help="score val on this text, corpus or token folder")
    add(
        "--limit", type=between(1, 10**9), help="the first N rows of each task, or N needle prompts"
    )
    add("--json", type=scores_file, help="write the scores to this file too")
    add("--sample", metavar="PROMPT", help="continue this text (and score only what --tasks names)")
    add("--temperature", type=float, default=0.8, help="of samples; 0 is greedy (default: 0.8)")
    add("--top-k", type=between(1, 10**9), help="sample among only the N likeliest tokens")
    add("--seed", type=between(0, 2**62), default=0, help="of the first sample (default: 0)")
    add("--tokens", type=between(1, 10**6), help="most in a sample (default: 80, or 256 bytes)")
    add("--samples", type=between(1, 10**4), default=1, help="how many (default: 1)")
    add("--lengths", type=lengths, default="4096,8192,16384", help="for niah, with commas")
    add("--haystack", type=Path, help="a text file for niah (default: WikiText)")
    add(
        "--batch-tokens",
        type=between(1, 10**9),
        help="lower it to save memory; scores stay the same",
    )
    add("--device", help="default: cuda, mps or cpu, whichever is there")
    add("--dtype", choices=DTYPES, default="fp32", help="default: fp32")
    args = parser.parse_args(argv)
    default = [] if args.sample is not None else names[:-1]
    args.tasks = [task.strip() for task in args.tasks.split(",")] if args.tasks else default
    if unknown := [task for task in args.tasks if task not in names]:
        parser.error(f"no task {unknown[0]!r}: choose from {','.join(names)}")
    if all(map(is_gpt2, args.runs)) and args.tasks == ["val"]:
        parser.error("GPT-2 has no validation set of its own: choose other --tasks")
    if any(map(is_gpt2, args.runs)) and "niah" in args.tasks and max(args.lengths) > 1024:
        parser.error("GPT-2 has only 1024 positions: try --lengths 512,1024")
    if "niah" in args.tasks and (args.limit or 500) * max(args.lengths) > 2**30:
        parser.error("for niah, --limit times the longest of --lengths can be 2^30 at most")
    if not 0 <= args.temperature < math.inf:
        parser.error("--temperature must be 0 or more")
    return args
