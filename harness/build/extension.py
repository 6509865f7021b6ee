"""Gets a recipe's extension from the cache, building it on a miss. Compile errors are cached too."""

import ctypes.util
import json
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from harness.build import cache, diagnostics, routes, toolchain
from harness.build.commands import CompilerFailed, PolicyFor, Runner
from harness.build.objects import Compiler, Object
from harness.build.outcome import NeedsGpu
from harness.build.recipe import Recipe
from harness.errors import HarnessError
from harness.record import Build, KernelResources, compiler_errors

_RECORD = "build.json"


def obtain(recipe: Recipe, timeout_s: float, held: ExitStack, policy: PolicyFor | None = None) -> tuple[Build, Path]:
    """The build and the folder with its library, which stays until `held` closes. Raises `CompilerFailed`."""
    cached = True

    def make(folder: Path) -> None:
        nonlocal cached
        cached = False
        (folder / _RECORD).write_text(json.dumps(_build(recipe, Runner(timeout_s, policy), folder)))

    for _ in range(2):
        folder = cache.obtain(recipe.key, make, held)
        try:
            record = json.loads((folder / _RECORD).read_text())
            if "rejected" in record:
                raise CompilerFailed(record["rejected"])
            if (folder / f"{recipe.name}.so").stat().st_size == record["size_bytes"]:
                kernels = tuple(KernelResources(**kernel) for kernel in record["kernels"])
                times = record["cpu_s"], record["wall_s"]
                return Build(recipe.name, recipe.key, record["method"], recipe.cuda, cached, *times, kernels), folder
        except (OSError, ValueError):
            pass
        cache.discard(recipe.key)  # damaged, for example by a power cut
    raise HarnessError(f"The build cache does not keep what is written to {folder}. Set HARNESS_CACHE_DIR.")


def has_driver() -> bool:
    """Whether NVIDIA's driver library is installed. It is not loaded."""
    return ctypes.util.find_library("cuda") is not None


def require_cuda_libraries(missing: set[str]) -> None:
    """Raises `NeedsGpu` if a link lacks these libraries only because this machine is not set up for a GPU."""
    if "torch_cuda" in missing:
        raise NeedsGpu("It compiles, but this build of PyTorch has no CUDA libraries to link it with.") from None
    if missing == {"cuda"} and not has_driver():
        raise NeedsGpu("It compiles, but linking it needs the NVIDIA driver (libcuda).") from None


def _build(recipe: Recipe, runner: Runner, folder: Path) -> dict[str, object]:
    with ExitStack() as held:
        compiler = Compiler(runner, held)
        try:
            objects = routes.stock(recipe, compiler) if recipe.stock else routes.fastest(recipe, compiler)
            try:
                _link(recipe, objects, runner, folder)
            except CompilerFailed as error:
                if "cannot find -l" in str(error) or all(item.method in ("plain", "stock") for item in objects):
                    raise
                objects = routes.stock(recipe, compiler)
                _link(recipe, objects, runner, folder)
        except CompilerFailed as error:
            if not error.is_cacheable:
                raise
            return {"rejected": str(error)}
    return {
        "method": max((item.method for item in objects), key=routes.METHODS.index),
        "cpu_s": runner.cpu_s,
        "wall_s": runner.wall_s,
        "size_bytes": (folder / f"{recipe.name}.so").stat().st_size,
        "kernels": [asdict(kernel) for kernel in diagnostics.kernels("\n".join(item.log for item in objects))],
    }


def _link(recipe: Recipe, objects: list[Object], runner: Runner, folder: Path) -> None:
    if recipe.cuda and not (toolchain.torch_root() / "lib" / "libtorch_cuda.so").exists():
        require_cuda_libraries({"torch_cuda"})
    command = [*toolchain.cxx(), *(str(item.path) for item in objects), *recipe.link_flags, "-o", f"{recipe.name}.so"]
    try:
        runner.run(command, folder)
    except CompilerFailed as error:
        require_cuda_libraries(compiler_errors.missing_libraries(str(error)))
        raise
