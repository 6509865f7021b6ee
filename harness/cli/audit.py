"""`audit`: can each problem tell a right solution from a lazy one?"""

from pathlib import Path

from harness.cli import options, parsing
from harness.errors import UsageError
from harness.job import Job, Source

_FOR_THE_REFERENCE = (
    *("--device", "--mode", "--precision", "--allow-tf32", "--seed", "--sizes", "--only-sizes", "--workload"),
    *("--timeout", "--memory", "--sandbox", "--allow-read", "--allow-env"),
)


def main(argv: list[str]) -> int:
    parser = options.parser(
        "audit",
        "Checks that problems can tell right solutions from lazy ones. Exits with 1 if one cannot.",
        "[PROBLEM ...]",
    )
    parser.add_argument(
        "targets", nargs="*", type=Path, metavar="PROBLEM", help="files, folders or names; default: all"
    )
    options.add_folders(parser)
    options.add_settings(parser)
    options.add_back_ends(parser)
    args = parser.parse_intermixed_args(argv)
    if not args.only_sizes:
        parsing.refuse(args, ["--sizes"], "in an audit unless --only-sizes comes with it")
    idle = ["--solutions", "--results", *options.setting_flags(without=_FOR_THE_REFERENCE)]
    parsing.warn_if_given(args, idle, "in an audit, which runs no solution and stores nothing")

    from harness.report import as_json
    from harness.report.screen import Screen
    from harness.schedule.selection import require_selection
    from harness.sources.discover import find_problems
    from harness.sources.problems import read_problem

    problems = []
    for target in args.targets or [args.problems]:
        path = target if target.exists() else args.problems / f"{target}.py"
        if not path.exists() and args.problems.exists():
            path = next((Path(p.path) for p in find_problems(args.problems) if p.name == str(target)), path)
        if not path.exists():
            raise UsageError(f"There is no problem {target}. Give a file, a folder, or a name from {args.problems}.")
        is_whole = path.suffix == ".py" and not (args.level or args.id)
        problems += [read_problem(path)] if is_whole else find_problems(path, levels=args.level, ids=args.id)
    options.warn_of_unmatched(args, problems)
    with options.evaluator_from(args, options.settings_from(args)) as evaluator:
        require_selection(evaluator, [Job(problem, Source("audit", "")) for problem in problems])
        records = sorted(evaluator.audit(problems), key=lambda record: record.problem)
    findings = [[record.reason] if record.reason else list(record.audit) for record in records]
    if args.json:
        rows = [
            {"problem": r.problem, "findings": f, "notes": list(r.notes)}
            for r, f in zip(records, findings, strict=True)
        ]
        as_json.emit("audit", {"problems": rows})
    else:
        for record, found in zip(records, findings, strict=True):
            Screen().say(f"{record.problem}: {'; '.join(found) or 'passes'}")
    return int(any(findings))
