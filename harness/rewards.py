"""Reward functions for verl and TRL, which take a model's whole reply. docs/training.md has the formula.

verl may run this file without importing it, so it keeps no state.
"""

import logging
import typing
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from harness.errors import HarnessError, UsageError
from harness.plain import from_plain
from harness.record import Record, Verdict
from harness.results.constant_answers import has_constant_answer
from harness.results.ranking import score
from harness.schedule.shared import shared_evaluator
from harness.settings import Settings
from harness.sources import back_end_use
from harness.sources.reading import source_from_text

__all__ = ["compute_score", "kernel_reward", "make_reward"]

_FOR_BEING_RIGHT, _HALFWAY_SPEEDUP, _FRAGILE_SHARE = 0.25, 2.0, 0.5
_DEFAULTS: dict[str, Any] = {"sandbox": "strict", "require_kernel": True, "check_only": False}
_FROM_VERL = ("reward_router_address", "reward_model_tokenizer")  # its reward loop adds them to every call
_PROBLEM_COLUMNS = ("problem", "code")
_SETTINGS = typing.get_type_hints(Settings)
_log = logging.getLogger("harness")


def compute_score(
    data_source: object, solution_str: str, ground_truth: str, extra_info: object = None, **options: Any
) -> float:
    """verl's reward for one reply, from 0 to 1. `ground_truth` is the problem's source.

    `options` are fields of `Settings`, or `server`. verl has no way to leave a sample out, so one that could not be
    judged gets 0, and a warning is logged.
    """
    if not isinstance(ground_truth, str):
        raise UsageError(f"`ground_truth` is a {type(ground_truth).__name__}. Put the problem's source text there.")
    chosen = _checked({name: value for name, value in options.items() if name not in _FROM_VERL})
    return _rewards([ground_truth], [solution_str], chosen)[0] or 0.0


def kernel_reward(completions: Sequence[Any], **columns: Any) -> list[float | None]:
    """TRL's rewards for a batch, from 0 to 1. The problems' sources are in the column `problem` or `code`.

    A sample gets None where the machine or its problem is at fault.
    """
    return _for_trl({}, completions, columns)


def make_reward(**options: Any) -> Callable[..., list[float | None]]:
    """A `kernel_reward` with other options: fields of `Settings`, or `server`."""
    return _Reward(_checked(options))


class _Reward:
    """It can be pickled, unlike a closure. TRL labels its metrics by `__name__`, and looks past a partial's."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options, self.__name__ = options, kernel_reward.__name__

    def __call__(self, /, completions: Sequence[Any], **columns: Any) -> list[float | None]:
        return _for_trl(self._options, completions, columns)


def _for_trl(options: dict[str, Any], completions: Sequence[Any], columns: dict[str, Any]) -> list[float | None]:
    usable = (columns[name] for name in _PROBLEM_COLUMNS if columns.get(name) is not None)
    texts = [list(column) for column in usable if all(isinstance(text, str) for text in column)]
    # A data set may have both, with only a title or a description in one.
    problems = max(texts, key=lambda column: any("get_inputs" in text for text in column), default=None)
    if problems is None or len(problems) != len(completions):
        raise UsageError(
            "The reward needs each completion's problem, as source text, in the data set's column `problem` or `code`. "
            f"It was given: {', '.join(columns) or 'none'}."
        )
    return _rewards(problems, completions, options)


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """As plain values. They may come from a YAML file, whose lists are of another type."""
    if unknown := sorted(options.keys() - _SETTINGS.keys() - {"server"}):
        raise UsageError(f"A reward has no option `{unknown[0]}`. Choose from: server, {', '.join(_SETTINGS)}.")
    checked = {}
    for name, value in options.items():
        is_list = isinstance(value, Sequence) and not isinstance(value, str)
        try:
            checked[name] = from_plain(_SETTINGS.get(name, str | None), list(value) if is_list else value)
        except ValueError as error:
            raise UsageError(f"The reward's option `{name}` is {value!r}: {error}.") from None
    if checked.get("check_only"):
        raise UsageError("A reward cannot be `check_only`, which lacks the timing and its checks. Leave it out.")
    _settings(Settings(), checked)
    return checked


def _settings(base: Settings, options: Mapping[str, Any]) -> Settings:
    return replace(base, **_DEFAULTS | {name: value for name, value in options.items() if name != "server"})


def _rewards(problems: Sequence[str], replies: Sequence[Any], options: Mapping[str, Any]) -> list[float | None]:
    evaluator = shared_evaluator(options.get("server"), options.get("device", "auto"))
    settings = _settings(evaluator.settings, options)
    futures: list[Future[Record] | None] = []
    try:
        for problem, reply in zip(problems, replies, strict=True):
            program = _program(reply)
            futures.append(evaluator.submit(problem, program, settings, reuse=True) if program else None)
        return [_awaited(future) if future else 0.0 for future in futures]
    finally:
        for future in filter(None, reversed(futures)):
            future.cancel()


def _program(reply: Any) -> str:
    """Without the blank lines that stand for its reasoning, so that equal programs are judged once. Empty if none."""
    if isinstance(reply, str):
        return source_from_text("solution", reply).text.strip("\n")
    if not (isinstance(reply, Sequence) and all(isinstance(message, Mapping) for message in reply)):
        raise UsageError(f"A completion is a {type(reply).__name__}. Give the reply's text, or its list of messages.")
    said = [_text(message.get("content")) for message in reply if message.get("role", "assistant") == "assistant"]
    return _program(next((text for text in reversed(said) if "ModelNew" in text), ""))


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or "" for part in content or () if isinstance(part, Mapping))


def _awaited(future: Future[Record]) -> float | None:
    try:
        record = future.result()
    except HarnessError as error:
        _log.warning(f"A sample was not judged: {error}")
        return None
    if not (record.verdict.scored or _lacks_a_package(record)):
        _log.warning(f"A sample was not judged ({record.verdict}): {record.reason}")
        return None
    return _reward(record)


def _lacks_a_package(record: Record) -> bool:
    """If that were no miss, a model could escape every bad reward with one import or include."""
    needed = back_end_use.packages(record.source) | back_end_use.header_libraries(record.source)
    return record.verdict == Verdict.NEEDS_GPU and bool(needed.difference(record.versions.get("back_ends", "").split()))


def _reward(record: Record) -> float:
    if not record.verdict.accepted:
        return 0.0
    proven = 0.0
    if (speedup := score(record)) and not has_constant_answer(record):
        proven = speedup.value if speedup.high < 1 else max(speedup.low, 1.0)
    reward = _FOR_BEING_RIGHT + (1 - _FOR_BEING_RIGHT) * proven / (proven + _HALFWAY_SPEEDUP)
    return reward * _FRAGILE_SHARE if record.verdict == Verdict.FRAGILE else reward
