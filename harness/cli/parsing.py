"""An argument parser that refuses what it would otherwise misread, and the types of its values."""

import argparse
import os
import re
import sys
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

from harness.errors import UsageError

_MOST_IN_A_RANGE = 1_000_000


class Parser(argparse.ArgumentParser):
    """Notes which flags were given, says so when one overrides itself, and reads paths as a shell would."""

    def __init__(self, program: str, description: str) -> None:
        super().__init__(program, description=description, allow_abbrev=False)
        self.register("action", None, Store)
        self.register("action", "store", Store)
        self.register("action", "store_true", _Switch)
        self.register("type", Path, _path)


class Store(argparse.Action):
    """The last value counts, so that a script's options can be overridden."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        if flag in given(args) and getattr(args, self.dest) != value:
            self.repeated(str(flag))
        _store(args, self.dest, value, flag)

    def repeated(self, flag: str) -> None:
        warn(f"{flag} was given more than once, and only the last counts.")


class Once(Store):
    """For a flag that `sweep` takes several times, and that a user may so expect to add up here too."""

    def repeated(self, flag: str) -> None:
        raise argparse.ArgumentError(self, "it takes one value here. Give it once, or use the command sweep")


class Extend(argparse.Action):
    """The values of a repeated flag add up."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        _store(args, self.dest, (*getattr(args, self.dest), *value), flag)


class _Switch(argparse.Action):
    def __init__(self, option_strings: list[str], dest: str, default: bool = False, **others: Any) -> None:
        super().__init__(option_strings, dest, nargs=0, default=default, **others)

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        _store(args, self.dest, True, flag)


def _store(args: argparse.Namespace, name: str, value: object, flag: str | None) -> None:
    setattr(args, name, value)
    args.given_flags = given(args) | {flag} if flag else given(args)


def given(args: argparse.Namespace) -> frozenset[str]:
    """The flags on the command line, also those that only repeat a default."""
    return getattr(args, "given_flags", frozenset())


def refuse(args: argparse.Namespace, flags: Iterable[str], where: str) -> None:
    """Raises UsageError if one of these flags was given. For flags whose being ignored would mislead."""
    if found := [flag for flag in flags if flag in given(args)]:
        raise UsageError(f"{', '.join(found)} cannot be used {where}. Leave {'them' if found[1:] else 'it'} out.")


def warn_if_given(args: argparse.Namespace, flags: Iterable[str], where: str) -> None:
    """For flags that have no effect here, and are harmless to ignore."""
    if found := [flag for flag in flags if flag in given(args)]:
        warn(f"{', '.join(found)} {'have' if found[1:] else 'has'} no effect {where}.")


def warn(message: str) -> None:
    print("warning:", message, file=sys.stderr)


def numbers(text: str) -> tuple[int, ...]:
    """Parses a list such as `1,3,10-12`."""
    found: list[int] = []
    for part in text.split(","):
        if not (bounds := re.fullmatch(r"\s*([0-9]+)\s*(?:-\s*([0-9]+)\s*)?", part)):
            raise argparse.ArgumentTypeError(f"{text!r} is not a list of whole numbers such as 1,3,10-12")
        first, last = int(bounds[1]), int(bounds[2] or bounds[1])
        if last < first:
            raise argparse.ArgumentTypeError(f"the range {first}-{last} runs backwards. Write {last}-{first}")
        if last - first >= _MOST_IN_A_RANGE:
            raise argparse.ArgumentTypeError(f"the range {first}-{last} is too long. End it at the last that exists")
        found += range(first, last + 1)
    return tuple(found)


def ranges(found: Iterable[int]) -> str:
    """The shortest list that `numbers` reads as these."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(sorted(set(found))), lambda item: item[1] - item[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def sizes(text: str) -> tuple[int, ...]:
    """Parses one shape's jittered sizes, such as `32,4096`."""
    if re.fullmatch(r"[0-9, ]*[0-9]-[0-9][0-9, -]*", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} holds a range, and --sizes is one shape. For several, give the command sweep a --sizes for each"
        )
    if re.fullmatch(r"[0-9, ]*,0[0-9]{2}(,[0-9, ]*)?", text):
        raise argparse.ArgumentTypeError(f"a comma in {text!r} separates two sizes. Write 4096, not 4,096")
    if not all(re.fullmatch(r"\s*0*[1-9][0-9]*\s*", part) for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of positive whole numbers such as 32,4096")
    return tuple(map(int, text.split(",")))


def name(text: str) -> tuple[str]:
    """One name, for `Extend`. A name may hold commas."""
    if not text:
        raise argparse.ArgumentTypeError("the name is empty. Give one, or leave the option out")
    return (text,)


def address(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the address is empty. Give one, or leave the option out")
    return text


def _path(text: str) -> Path:
    """A shell leaves the tilde of `--results=~/here` alone, and `Path` takes an unset variable for this folder."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty. Give a file or a folder; . is this one")
    return Path(os.path.expanduser(text))
