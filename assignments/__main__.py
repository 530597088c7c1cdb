"""The instructor's two commands. Students run the second on their own folder."""

from collections.abc import Sequence
from pathlib import Path

from assignments.catalogue import HAND_IN
from assignments.grading import grade
from assignments.starter import start
from tapered_lm.console import Parser, between, command


@command()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("Write a student's copy of an assignment, or mark hand-ins.")
    commands = parser.add_subparsers(dest="command", required=True)
    starting = commands.add_parser("start", description="Write a student's copy.")
    grading = commands.add_parser("grade", description="Mark hand-ins. THIS RUNS THEIR CODE.")
    for sub in starting, grading:
        sub.add_argument("number", type=int, choices=HAND_IN)
    starting.add_argument("folder", type=Path, help="a new or empty folder")
    add = grading.add_argument
    add("folders", nargs="+", type=Path, help="one for each hand-in")
    add("--csv", type=Path, help="write a row for each folder to this file")
    add("--seconds", type=between(1, 86400), default=60, help="for each hand-in (default: 60)")
    args = parser.parse_args(argv)
    if args.command == "start":
        start(args.number, args.folder)
    else:
        grade(args.number, args.folders, args.csv, args.seconds)


if __name__ == "__main__":
    main()
