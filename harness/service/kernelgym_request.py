"""Turns a request of KernelGYM's into a job and its settings."""

import ast
import keyword
import re
from dataclasses import dataclass, replace

from harness import limits
from harness.job import Job, Source
from harness.schedule.server.messages import Submission
from harness.service.capacity import Refusal
from harness.service.fields import Fields
from harness.settings import Settings
from harness.sources.paired import UNPARSABLE, reference_half
from harness.sources.reading import source_from_text

_COMPILED = ("torch_compile", "torch-compile", "compile")
# The harness chooses its own trials and recognises the back end. These are only checked for their types.
_WITHOUT_EFFECT = {
    **dict.fromkeys(("num_correct_trials", "num_perf_trials", "num_warmup"), int),
    **dict.fromkeys(("backend", "priority"), str),
    **dict.fromkeys(("verbose_errors", "enable_profiling", "detect_decoy_kernel", "use_reference_cache"), bool),
}


@dataclass(frozen=True)
class Request:
    task_id: str
    submission: Submission
    refresh: bool  # judge it again, even if this id has its result


def request_of(given: Fields, defaults: Settings) -> Request:
    task_id = given.id("task_id")
    if given.get("workflow", str, "kernelbench").strip().lower() != "kernelbench":
        raise given.fault("workflow", "must be kernelbench, the only one that this server runs.")
    problem, solution = _source(given, "reference_code", "problem"), _source(given, "kernel_code", "solution")
    entry_point = given.get("entry_point", str, "") or "Model"
    if not entry_point.isidentifier() or keyword.iskeyword(entry_point):
        raise given.fault("entry_point", "must be the name of the reference's class.")
    for name, kind in _WITHOUT_EFFECT.items():
        given.get(name, kind, None)
    refresh = given.get("force_refresh", bool, False)
    submission = Submission(_job(problem, solution, entry_point), _settings(given, defaults), reuse=not refresh)
    return Request(task_id, submission, refresh)


def _source(given: Fields, field: str, name: str) -> Source:
    if len(text := given.text(field)) > limits.SOURCE_BYTES:
        raise Refusal(413, f"`{field}` is larger than {limits.SOURCE_BYTES >> 20} MiB. Keep data out of it.", field)
    return source_from_text(name, text)


def _settings(given: Fields, defaults: Settings) -> Settings:
    if (timeout_s := given.get("timeout", float, defaults.timeout_s)) <= 0:
        raise given.fault("timeout", "must be a positive number of seconds.")
    baseline = given.get("reference_backend", str, "").strip().lower()
    is_timed = given.get("run_performance", bool, given.get("measure_performance", bool, not defaults.check_only))
    return replace(
        defaults,
        timeout_s=timeout_s,
        compile_baseline=baseline in _COMPILED if baseline else defaults.compile_baseline,
        check_only=not is_timed,
    )


def _job(problem: Source, solution: Source, entry_point: str) -> Job:
    """Gives the two classes the names `Model` and `ModelNew`, in lines added at the end."""
    is_wrapped = _wraps_its_arguments(problem.text)
    if entry_point == "Model" and not is_wrapped:
        return Job(problem, solution)
    own = next((name for name in (f"{entry_point}New", "ModelNew") if _binds(solution.text, name)), None)
    if own is None and not solution.fault:
        solution = replace(solution, fault=f"the code defines no {entry_point}New: give the solution's class that name")
    if _binds(problem.text, "Model"):  # a solution may borrow it
        solution = replace(solution, text=_free_name(solution.text, "Model"))
    return Job(
        _with_class_name(problem, entry_point, "Model", is_wrapped),
        _with_class_name(solution, own, "ModelNew", is_wrapped),
    )


def _with_class_name(source: Source, old: str | None, new: str, is_wrapped: bool) -> Source:
    if old is None or (old == new and not is_wrapped):
        return source
    old = _free_name(old, new)
    wrapper = f"def {new}(_, given):\n    return {old}(**given) if isinstance(given, dict) else {old}(*given)"
    return replace(source, text=f"{_free_name(source.text, new)}\n\n{wrapper if is_wrapped else f'{new} = {old}'}\n")


def _free_name(text: str, name: str) -> str:
    """Renames the text's own uses of `name`, so that it can be bound to something else."""
    return re.sub(rf"(?<![\w.]){name}\b", f"{name}_", text)


def _binds(text: str, name: str) -> bool:
    return bool(re.search(rf"^[ \t]*(?:(?:class|def)[ \t]+{name}\b|{name}[ \t]*=)", text, re.MULTILINE))


def _wraps_its_arguments(problem: str) -> bool:
    """Whether `get_init_inputs` returns `[[], arguments]`, which KernelGYM takes apart."""
    try:
        statements = reference_half(problem).body
    except UNPARSABLE:
        return False
    for function in (s for s in statements if isinstance(s, ast.FunctionDef) and s.name == "get_init_inputs"):
        match function.body[-1]:
            case ast.Return(ast.List([first, _]) | ast.Tuple([first, _])):
                return isinstance(first, ast.List | ast.Tuple) and not first.elts
    return False
