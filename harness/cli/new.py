"""`new`: write a working solution to start from."""

import argparse
import difflib
import os
from pathlib import Path

from harness.cli import options
from harness.cli.single import run_command
from harness.errors import UsageError
from harness.job import DEFINITION, Source
from harness.sources.discover import PAIRED, find_problems
from harness.sources.naming import sample_of
from harness.sources.starter.compose import BACKENDS, starter
from harness.system.paths import PACKAGE, shown


def main(argv: list[str]) -> int:
    parser = options.parser("new", "Write a correct solution, with one small kernel wired in, to start from.")
    parser.add_argument("problem", metavar="PROBLEM", help="the problem's name, or its file")
    parser.add_argument("name", metavar="NAME", help="the new solution's name")
    parser.add_argument("--backend", choices=BACKENDS, default="cuda", help="the kernel's language (default: cuda)")
    options.add_folders(parser)
    args = parser.parse_args(argv)

    from harness.report.as_json import emit
    from harness.report.screen import Screen

    problem = _problem(args)
    if problem.form == DEFINITION:
        place = args.solutions / problem.name / f"{args.name.removesuffix('.py')}.py"
        raise UsageError(f"{problem.name} is a definition. To start, copy its `reference` to {place}.")
    if args.solutions.is_relative_to(PACKAGE):  # an upgrade would delete it from there
        Path("solutions").mkdir(exist_ok=True)
        args.solutions = Path("solutions")
    path = args.solutions / problem.name / f"{_checked(args.name.removesuffix('.py'))}.py"
    _create(path, starter(problem, args.backend))
    command = run_command(args, path)
    if args.json:
        found = {"problem": problem.name, "solution": path.stem, "backend": args.backend}
        emit("new", found | {"path": shown(path), "run": command})
    else:
        Screen().verbatim(f"Wrote {shown(path)}. To judge it each time you save:\n  {command} --watch")
    return 0


def _problem(args: argparse.Namespace) -> Source:
    problems = find_problems(args.problems, levels=args.level, ids=args.id)
    if os.path.isfile(args.problem):
        file = Path(args.problem).resolve()
        if not (found := [problem for problem in problems if Path(problem.path).resolve() == file]):
            raise UsageError(f"{args.problem} is not in {args.problems}. Add --problems {file.parent}.")
        return found[0]
    name = args.problem.removesuffix(".py")
    found = [p for p in problems if p.name == name] or [p for p in problems if p.name.endswith(f"/{name}")]
    if len(found) == 1:
        return found[0]
    names = [problem.name for problem in found or problems]
    close = names if found else difflib.get_close_matches(name, names) or names[:10]
    raise UsageError(f"{args.problems} has no single problem named {name!r}. Try one of: {', '.join(close)}.")


def _checked(name: str) -> str:
    if not name or name.startswith(("_", ".", "-")) or "/" in name or not name.isprintable():
        raise UsageError(f"{name!r} cannot name a solution. Give a plain file name that starts with a letter or digit.")
    if name == PAIRED or sample_of(name):
        owner = "a problem file's own solution" if name == PAIRED else "a KernelBench sample"
        raise UsageError(f"The name {name!r} means {owner}. Choose another.")
    return name


def _create(path: Path, text: str) -> None:
    if os.path.lexists(path):
        raise UsageError(f"{path} already exists, and was left as it is. Choose another name.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another name or --solutions.") from error
