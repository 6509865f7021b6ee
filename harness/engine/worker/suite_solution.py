"""Imports or builds a solution to a suite's problem, with the factory that stands for `ModelNew`."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from torch import nn
from torch.utils import cpp_extension

from harness.engine.model.arguments import bound
from harness.engine.model.entry_point import DestinationPassing, Returning
from harness.engine.model.loading import execute
from harness.engine.model.workspace import Workspace
from harness.engine.problem.shaped import shapes_module
from harness.engine.worker.diagnosis import NotLoadable
from harness.job import DEFINITION, JSON, Job, Source
from harness.settings import Settings
from harness.sources.companions import imported_modules
from harness.sources.suites.fields import Fields
from harness.sources.suites.solution import PYTHON, TVM_FFI, Solution, solution_of

Factory = Callable[..., nn.Module]
_PACKAGE, _EXTENSION = "solution_sources", "benchmark_kernel"  # SOL-ExecBench's solutions may spell the latter out
_WITHOUT_TORCHS_MACROS = [
    f"-U__CUDA_NO_{name}__"
    for name in ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")
]


def unpacked(job: Job, workspace: Workspace) -> Job:
    """A JSON solution's sources are written out. Its entry file then stands for it, so that errors cite that."""
    source = job.solution
    if source.form != JSON:
        return workspace.adopted(job)
    entry = solution_of(Fields.parsed(source.text)).entry_file
    path = workspace.unpack(source) / entry
    text = path.read_text("utf-8", "replace")
    return replace(job, solution=replace(source, text=text, path=str(path), spec=source.text))


def load(job: Job, workspace: Workspace, settings: Settings, arch: str) -> tuple[ModuleType, Factory]:
    if job.solution.form == JSON:
        return _from_json(job.solution, settings, arch)
    source, file = job.solution, workspace.place(job.problem, "problem")
    imported = set().union(*map(imported_modules, (source.text, *source.files.values())))
    reference = execute(job.problem, job.problem.text, "reference", file) if "reference" in imported else None
    if "shapes" in imported and job.problem.form != DEFINITION:
        shapes_module(job.problem, file)
    module = execute(source, workspace.program(source), "solution", workspace.place(source, "solution"))
    usual = "run" if job.problem.form == DEFINITION else "Model"
    name = next((name for name in ("ModelNew", usual) if callable(getattr(module, name, None))), None)
    if name is None:
        raise NotLoadable(f"the file defines neither {usual} nor ModelNew")
    made = getattr(module, name)
    if job.problem.form == DEFINITION:
        return module, lambda outputs: Returning(made, outputs, settings) if name == "run" else made()

    def shaped(shape: dict[str, Any], arguments: Any) -> nn.Module:
        vars(reference or ModuleType("")).update(shape)
        model: nn.Module = bound(made, arguments)()
        return model

    return module, shaped


def _from_json(source: Source, settings: Settings, arch: str) -> tuple[ModuleType, Factory]:
    solution = solution_of(Fields.parsed(source.spec))
    folder = Path(source.path).parents[len(PurePosixPath(solution.entry_file).parts) - 1]
    if solution.binding == PYTHON:
        module = holder = _imported(source, solution, folder)
    else:
        module, holder = ModuleType("solution"), _built(solution, folder, arch)
    if not callable(function := getattr(holder, solution.entry_function, None)):
        has = "define" if solution.binding == PYTHON else "export"
        raise NotLoadable(f"`spec.entry_point` names {solution.entry_function}, which its sources do not {has}")
    return module, partial(
        DestinationPassing if solution.passes_destinations else Returning, function, settings=settings
    )


def _imported(source: Source, solution: Solution, folder: Path) -> ModuleType:
    """SOL-ExecBench's sources import each other by name, and FlashInfer's as a package. Both ways work."""
    sys.path.insert(0, str(folder))
    sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
    sys.modules[_PACKAGE].__path__ = [str(folder)]
    package = ".".join([_PACKAGE, *PurePosixPath(solution.entry_file).parent.parts])
    return execute(source, source.text, "solution", source.path, {"__package__": package})


def _built(solution: Solution, folder: Path, arch: str) -> Any:
    """Through `cpp_extension.load`, whatever the binding, so that the build is cached and confined like any other."""
    cutlass = Path(os.environ.get("CUTLASS_DIR", "/usr/local/cutlass"))
    includes = [folder, *filter(os.path.isdir, (cutlass / "include", cutlass / "tools/util/include"))]
    nvcc_flags, link_flags = list(solution.cuda_cflags), list(solution.ld_flags)
    if arch == "10.0" and "B200" in solution.targets and not any("arch" in flag for flag in nvcc_flags):
        nvcc_flags.append("-gencode=arch=compute_100a,code=sm_100a")
    if solution.binding == TVM_FFI:
        import tvm_ffi
        from tvm_ffi import libinfo

        includes += [Path(libinfo.find_include_path()), Path(libinfo.find_dlpack_include_path())]
        nvcc_flags += _WITHOUT_TORCHS_MACROS
        link_flags += [f"-L{os.path.dirname(libinfo.find_libtvm_ffi())}", "-ltvm_ffi"]
    built = cpp_extension.load(
        _EXTENSION,
        [str(folder / path) for path in solution.compiled],
        extra_cflags=[*["-O2"] * (solution.binding == TVM_FFI), *solution.cflags],
        extra_cuda_cflags=nvcc_flags,
        extra_ldflags=link_flags,
        extra_include_paths=list(map(str, includes)),
        with_cuda=solution.is_cuda or None,
        is_python_module=solution.binding != TVM_FFI,
    )
    return tvm_ffi.load_module(built) if solution.binding == TVM_FFI else built
