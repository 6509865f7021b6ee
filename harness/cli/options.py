"""The options that several commands share."""

import argparse
import os
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.cli import parsing
from harness.errors import SettingError, UsageError
from harness.job import Job, Source
from harness.settings import DEVICES, MODES, PRECISIONS, RANKS, SANDBOXES, Settings
from harness.sources.naming import place_of
from harness.system.paths import SHIPPED, shown

if TYPE_CHECKING:
    from harness.schedule.evaluator import Evaluator

BACK_ENDS = ("--ray", "--server")


def _baseline(text: str) -> bool:
    if text not in ("eager", "compile"):
        raise argparse.ArgumentTypeError(f"choose eager or compile, not {text!r}")
    return text == "compile"


# For each field of Settings: its flag, its help, and the rest of what argparse needs.
_FLAGS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "device": ("--device", "where to run (default: a GPU if there is one)", {"choices": DEVICES}),
    "mode": ("--mode", "the modes to check and time (default: both)", {"choices": MODES}),
    "precision": (
        "--precision",
        "cast floating-point inputs and weights",
        {"choices": tuple(PRECISIONS), "action": parsing.Once},
    ),
    "allow_tf32": ("--allow-tf32", "grant TF32 to matrix products, in the solution and the baseline", {}),
    "compile_baseline": (
        "--baseline",
        "compile: time torch.compile as well",
        {"type": _baseline, "metavar": "{eager,compile}"},
    ),
    "backward": ("--backward", "check gradients, and time forward plus backward", {}),
    "sanitize": ("--sanitize", "run compute-sanitizer too", {}),
    "kernelbench_rule": ("--kernelbench-rule", "add what the rule of the problem's own suite would say", {}),
    "sandbox": ("--sandbox", "how far a solution is confined (default: %(default)s)", {"choices": SANDBOXES}),
    "allow_read": (
        "--allow-read",
        "let a solution read this file or folder too; give it again for more",
        {"type": lambda path: (path,), "metavar": "PATH", "action": parsing.Extend},
    ),
    "allow_env": (
        "--allow-env",
        "pass this variable on to a solution too; give it again for more",
        {"type": lambda name: (name,), "metavar": "NAME", "action": parsing.Extend},
    ),
    "require_kernel": ("--require-kernel", "a solution without a kernel of its own is invalid", {}),
    "check_only": ("--check-only", "give verdicts without timing", {}),
    "rank": (
        "--rank",
        "the clock that ranks and scores: each call of a loop (wall, the default), or GPU time alone",
        {"choices": RANKS},
    ),
    "stock_build": ("--stock-build", "build exactly as load_inline does, however slowly", {}),
    "seed": ("--seed", "repeat the trials of an earlier run", {"type": int, "metavar": "N"}),
    "sizes": (
        "--sizes",
        "time at these jittered sizes, in the order get_inputs asks",
        {"type": parsing.sizes, "metavar": "N,N", "action": parsing.Once},
    ),
    "workloads": (
        "--workload",
        "only this one of the problem's workloads; give it once for each",
        {"type": parsing.name, "metavar": "NAME", "action": parsing.Extend},
    ),
    "only_sizes": ("--only-sizes", "make every trial at --sizes (or the nominal ones), and at no other shape", {}),
    "timeout_s": (
        "--timeout",
        "bound on one solution's running (default: %(default)g)",
        {"type": float, "metavar": "SECONDS"},
    ),
    "build_timeout_s": (
        "--build-timeout",
        "bound on its builds (default: %(default)g)",
        {"type": float, "metavar": "SECONDS"},
    ),
    "time_budget_s": (
        "--time-budget",
        "sampling for each mode and shape (default: %(default)g)",
        {"type": float, "metavar": "SECONDS"},
    ),
    "memory_gib": (
        "--memory",
        "bound on its host memory (default: half the machine's)",
        {"type": float, "metavar": "GIB"},
    ),
}


# The sections of --help. A flag in none of them is for every day, and comes first.
_SECTIONS = {
    "what is checked": (
        *("workloads", "precision", "allow_tf32", "backward", "sanitize", "require_kernel", "check_only"),
        *("only_sizes", "kernelbench_rule", "seed"),
    ),
    "what is timed": ("rank", "sizes", "time_budget_s"),
    "how a solution runs": (
        "device",
        "sandbox",
        "allow_read",
        "allow_env",
        "timeout_s",
        "build_timeout_s",
        "memory_gib",
        "stock_build",
    ),
}


def program() -> str:
    return "kernel-harness" if Path(sys.argv[0]).name == "kernel-harness" else "python run_eval.py"


def parser(command: str, description: str, operands: str | None = None) -> argparse.ArgumentParser:
    """With `operands`, its usage line has those and does not list the options."""
    made = parsing.Parser(f"{program()} {command}".strip(), description)
    made.usage = None if operands is None else f"%(prog)s {operands} [options]".replace("  ", " ")
    made.add_argument("--json", action="store_true", help="print JSON instead of text")
    return made


def add_folders(parser: argparse.ArgumentParser) -> None:
    """Adds the folder flags. They default to the working directory's folders, else to the shipped ones."""
    home = Path() if Path("problems").is_dir() else SHIPPED
    group = parser.add_argument_group("folders")
    for name, default in (("problems", home / "problems"), ("solutions", None), ("results", Path("results"))):
        group.add_argument(
            f"--{name}", type=Path, default=default, metavar="DIR", action=_Folder, help=f"default: {name}"
        )
    for flag, example, what in (("--level", "1,2", "levels"), ("--id", "1,5-9", "problem ids")):
        text = f"only these KernelBench {what}"
        group.add_argument(flag, type=parsing.numbers, action=parsing.Extend, default=(), metavar=example, help=text)
    parser.set_defaults(solutions=(Path() if Path("solutions").is_dir() else home) / "solutions")


class _Folder(parsing.Store):
    """Solutions lie beside their problems, unless `--solutions` says otherwise."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, path: Any, flag: str | None = None
    ) -> None:
        if self.dest == "problems" and "--solutions" not in parsing.given(args):
            from harness.sources.discover import default_solutions

            args.solutions = default_solutions(path)
        super().__call__(parser, args, path, flag)


def require_results_folder(args: argparse.Namespace) -> None:
    if file := next((path for path in (args.results, *args.results.parents) if os.path.isfile(path)), None):
        raise UsageError(f"{file} is a file. Give --results a folder.")


def add_back_ends(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("on other machines").add_argument
    add("--ray", type=parsing.address, metavar="ADDRESS", help="run on a Ray cluster")
    add("--server", type=parsing.address, metavar="URL", help="have a running serve judge (default: HARNESS_SERVER)")


def evaluator_from(args: argparse.Namespace, settings: Settings) -> "Evaluator":
    from harness.schedule.evaluator import Evaluator, server_url

    evaluator = Evaluator(settings, ray=args.ray, server=args.server)
    for name in ("sandbox", "timeout_s", "build_timeout_s", "time_budget_s", "memory_gib"):
        flag, held = _FLAGS[name][0], getattr(evaluator.settings, name)
        if flag in parsing.given(args) and held != getattr(settings, name):
            parsing.warn(f"The server limits every job to {flag} {held}.")
    if server_url(args.server) and not args.ray:
        parsing.warn_if_given(args, ["--allow-read", "--allow-env"], "with a server, whose own grants hold")
    return evaluator


def add_settings(parser: argparse.ArgumentParser, *, without: Collection[str] = ()) -> None:
    """Adds a flag for each field of Settings, but for the fields named in `without`."""
    defaults, groups = Settings(), dict[str, Any]()
    for title, names in _SECTIONS.items():
        groups |= dict.fromkeys(names, parser.add_argument_group(title))
    for name, (flag, text, extra) in _FLAGS.items():
        if name not in without:
            groups.get(name, parser).add_argument(
                flag, dest=name, default=getattr(defaults, name), help=text, **(extra or {"action": "store_true"})
            )


def setting_flags(*, without: Collection[str] = ()) -> list[str]:
    return [flag for flag, _, _ in _FLAGS.values() if flag not in without]


def settings_from(args: argparse.Namespace) -> Settings:
    try:
        settings = Settings(**{name: getattr(args, name) for name in _FLAGS if hasattr(args, name)})
    except SettingError as error:
        raise UsageError(error.naming(_FLAGS[error.field][0])) from None
    if settings.check_only:
        untimed = "with --check-only, which times nothing"
        parsing.refuse(args, ["--baseline"] * settings.compile_baseline, untimed)
        parsing.warn_if_given(args, ["--time-budget", "--rank"], untimed)
    elif "--time-budget" in parsing.given(args):
        most_s = settings.time_budget_s * (1 if settings.sizes or settings.only_sizes else 3) * len(settings.modes)
        if most_s > settings.timeout_s:
            parsing.warn(
                f"--time-budget allows {most_s:g} s of sampling in all, but sampling stops once a solution has run "
                f"for half of its {settings.timeout_s:g} s. Raise --timeout too."
            )
    return settings


def flags_for(settings: Settings) -> list[str]:
    words, defaults = [], Settings()
    for name, (flag, _, extra) in _FLAGS.items():
        if name in ("workloads", "allow_read", "allow_env"):
            words += [f"{flag}={value}" for value in getattr(settings, name)]
        elif (value := getattr(settings, name)) != getattr(defaults, name):
            shown = (
                "compile" if flag == "--baseline" else ",".join(map(str, value)) if flag == "--sizes" else str(value)
            )
            words += [flag, shown] if extra else [flag]
    return words


def jobs_from(args: argparse.Namespace, targets: Sequence[Path]) -> list[Job]:
    from harness.sources.discover import find_jobs

    if "--solutions" in parsing.given(args) and not args.solutions.exists():
        raise UsageError(f"There is no solutions folder {args.solutions}. Check --solutions.")
    if targets and "--problems" in parsing.given(args) and not args.problems.exists():
        raise UsageError(f"{args.problems} does not exist. Check --problems.")
    for target in targets:
        if not os.path.exists(target) and (advice := _suggestion_for(args, target)):
            raise UsageError(f"{target} does not exist. {advice}")
    return find_jobs(args.problems, args.solutions, targets, levels=args.level, ids=args.id)


def _suggestion_for(args: argparse.Namespace, target: Path) -> str:
    """For a word that is no path: a part of a list, or the name of a problem or a solution."""
    if re.fullmatch("[0-9,-]+", str(target)):
        return "Write a list with commas and no spaces, as in --sizes 32,4096."
    if target.is_absolute() or not target.name:
        return ""
    file = Path(f"{str(target).removesuffix('.py')}.py")
    folders = (Path(), args.problems, args.solutions, *sorted(args.solutions.glob("*")))
    found = [shown(folder / file) for folder in folders if os.path.isfile(folder / file)]
    return f"Give its file: {' or '.join(found[:3])}" if found else ""


def warn_of_unmatched(args: argparse.Namespace, selected: Iterable[Source]) -> None:
    """Names the values of --level and --id that selected nothing, where others did."""
    paths = {problem.path for problem in selected}
    if "" in paths:  # a problem that was not found has no number, and its rows say so
        return
    places = [place_of(Path(path)) for path in paths] if args.level or args.id else []
    for name in ("level", "id"):
        if unmatched := set(getattr(args, name)) - {getattr(place, name) for place in places}:
            parsing.warn(f"Nothing was selected by --{name} {parsing.ranges(unmatched)}.")
