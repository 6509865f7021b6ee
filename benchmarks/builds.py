"""Cold builds through the harness against stock `load_inline`, each in a fresh process.

    python benchmarks/builds.py SOLUTION_OR_FOLDER ...
    python benchmarks/builds.py --outputs --jobs 10 SOLUTION=PROBLEM ...     # on a GPU

The solutions are executed, so use only files that you trust.
"""

import argparse
import functools
import hashlib
import importlib.util
import json
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness.build import toolchain

SAMPLE_ELEMENTS = 100_000


@dataclass
class Side:
    """One solution, built one way."""

    cpu_s: float = 0.0
    compiles: bool = True
    methods: list[str] = field(default_factory=list)
    libraries: list[str] = field(default_factory=list)
    docstrings: list[str] = field(default_factory=list)
    ran: str = ""  # the exception's type if running the model raised


@dataclass(frozen=True)
class Row:
    solution: str
    stock: Side
    fast: Side
    device_code: str
    outputs: str

    @property
    def ratio(self) -> float:
        return self.stock.cpu_s / self.fast.cpu_s


def cpu_s() -> float:
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def measure(way: str, solution: str, problem: str, folder: str, arch: str) -> None:
    """The fresh process: execute the solution, and count the CPU time spent inside its `load_inline` calls."""
    from torch.utils import cpp_extension

    side, source = Side(), Path(solution).read_text()
    if way == "fast":
        from harness.build import cache, intercept, sharing

        class Builder(intercept.Builder):
            def obtain(self, recipe: Any, *rest: Any) -> Any:
                if not sharing.is_shareable(recipe):  # as in a sandboxed worker, where it then takes the stock route
                    cache.use_private(Path(folder))
                return super().obtain(recipe, *rest)

        intercept.install(
            source=source,
            filename=solution,
            arch=arch,
            stock=False,
            lineinfo=False,
            timeout_s=3600,
            on_start=lambda: None,
            on_end=lambda build: side.methods.extend([build.method] if build else []),
            builder=Builder(),
        )

    def timed(load_inline: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before_s = cpu_s()
        try:
            module = load_inline(*args, **kwargs)
        except Exception:
            side.compiles = False
            raise
        finally:
            side.cpu_s += cpu_s() - before_s
        side.libraries.append(getattr(module, "__file__", module))
        side.docstrings += [str(item.__doc__) for name, item in sorted(vars(module).items()) if name[0] != "_"]
        return module

    cpp_extension.load_inline = functools.partial(timed, cpp_extension.load_inline)
    try:
        names: dict[str, Any] = {"__name__": "solution", "__file__": solution}
        exec(compile(source, solution, "exec"), names)
        if problem:
            run_model(names["ModelNew"], Path(problem), Path(folder) / "outputs.pt")
    except Exception as error:
        side.ran = type(error).__name__
    (Path(folder) / "side.json").write_text(json.dumps(asdict(side)))


def run_model(model_class: Callable[..., Any], problem: Path, result: Path) -> None:
    """Save a hash and an even sample of each output of one seeded call."""
    import torch
    from torch.utils._pytree import tree_leaves

    names: dict[str, Any] = {"__name__": "problem"}
    exec(compile(problem.read_text(), str(problem), "exec"), names)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = model_class(*names["get_init_inputs"]()).to(device)
    with torch.device(device):
        inputs = names["get_inputs"]()
    with torch.no_grad():
        outputs = model(*(item.to(device) if torch.is_tensor(item) else item for item in inputs))
    saved = []
    for output in filter(torch.is_tensor, tree_leaves(outputs)):
        flat = output.reshape(-1).contiguous().cpu()
        digest = hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()
        saved.append((digest, flat[:: max(1, len(flat) // SAMPLE_ELEMENTS)].double().clone()))
    torch.save(saved, result)


def build(way: str, solution: Path, problem: Path | None, folder: Path, options: argparse.Namespace) -> Side:
    """Run `measure` with nothing cached but the one-time set-up."""
    if way == "fast" or not (folder / "side.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        env = {**os.environ, "TORCH_EXTENSIONS_DIR": str(folder), "TORCH_CUDA_ARCH_LIST": f"{options.arch}+PTX"}
        if way == "fast":
            shutil.copytree(options.work / "set-up", folder / "cache", copy_function=os.link)
            env["HARNESS_CACHE_DIR"] = str(folder / "cache")
        arguments = [way, str(solution), str(problem or ""), str(folder), options.arch]
        with (folder / "log").open("w") as log:
            subprocess.run([sys.executable, __file__, "--measure", *arguments], env=env, stdout=log, stderr=log)
    if not (folder / "side.json").exists():
        return Side(ran="crashed")
    return Side(**json.loads((folder / "side.json").read_text()))


def machine_code(libraries: list[str]) -> list[str] | None:
    """Each kernel's instructions and their encodings, without its name. None without a disassembler."""
    triton = importlib.util.find_spec("triton")
    extra = [str(Path(triton.origin).parent / "backends/nvidia/bin")] if triton and triton.origin else []
    path = os.pathsep.join([os.environ["PATH"], *extra])
    if not (cuobjdump := shutil.which("cuobjdump", path=path)):
        return None
    kernels = []
    for library in libraries:
        done = subprocess.run([cuobjdump, "-sass", library], capture_output=True, text=True, env={"PATH": path})
        for function in done.stdout.split("Function : ")[1:]:
            kernels.append(" ".join(" ".join(re.findall(r"^\s*/\*.*", function, re.MULTILINE)).split()))
    return sorted(kernels)


def compare_device_code(stock: Side, fast: Side) -> str:
    expected, actual = machine_code(stock.libraries), machine_code(fast.libraries)
    return "-" if not (expected or actual) else "identical" if expected == actual else "DIFFERENT"


def compare_outputs(folder: Path, stock: Side, fast: Side) -> str:
    """`close` allows for atomics, whose order changes from run to run."""
    files = [folder / way / "outputs.pt" for way in ("stock", "fast")]
    if not all(file.exists() for file in files):
        return "-" if not any(file.exists() for file in files) else f"DIFFERENT ({stock.ran or fast.ran})"
    import torch

    expected, actual = (torch.load(file) for file in files)
    if [digest for digest, _ in expected] == [digest for digest, _ in actual]:
        return "identical"
    close = len(expected) == len(actual) and all(
        a.shape == b.shape and torch.allclose(a, b, 0, 1e-5 * float(a.nan_to_num(0, 0, 0).abs().max()), equal_nan=True)
        for (_, a), (_, b) in zip(expected, actual, strict=True)
    )
    return "close" if close else "DIFFERENT"


def compare(solution: Path, problem: Path | None, options: argparse.Namespace) -> Row | None:
    identity = solution.read_bytes() + (problem.read_bytes() if problem else b"") + options.arch.encode()
    folder = options.work / hashlib.sha256(identity).hexdigest()[:16]
    stock, fast = (build(way, solution, problem, folder / way, options) for way in ("stock", "fast"))
    name = f"{solution.parent.name}/{solution.name}"
    if not (stock.cpu_s and fast.cpu_s):
        print(f"{name}: left out, no build was measured ({stock.ran or fast.ran or 'no call'})", flush=True)
        return None
    row = Row(name, stock, fast, compare_device_code(stock, fast), compare_outputs(folder, stock, fast))
    verdicts = "/".join("builds" if side.compiles else "fails" for side in (stock, fast))
    print(
        f"{stock.cpu_s:7.1f} {fast.cpu_s:6.1f} {row.ratio:5.1f}x  {verdicts:13}  {'+'.join(fast.methods) or '-':8}  "
        f"{row.device_code:11}  {row.outputs:9}  {name}",
        flush=True,
    )
    return row


def summarise(rows: list[Row]) -> bool:
    """Print the totals. True if the two ways agree on everything."""
    groups = {"all": rows, "that build": [row for row in rows if row.stock.compiles]}
    groups["that fail"] = [row for row in rows if not row.stock.compiles]
    for label, group in groups.items():
        if group:
            stock_s, fast_s = (statistics.median(getattr(row, way).cpu_s for row in group) for way in ("stock", "fast"))
            ratios = sorted(row.ratio for row in group)
            print(
                f"{len(group)} {label}: median {stock_s:.1f} CPU-s stock, {fast_s:.1f} fast; "
                f"median ratio {statistics.median(ratios):.1f}x ({ratios[0]:.1f}x to {ratios[-1]:.1f}x)"
            )
    same_verdict = sum(row.stock.compiles == row.fast.compiles for row in rows)
    same_docs = sum(row.stock.docstrings == row.fast.docstrings for row in rows)
    print(f"Whether it compiles agrees on {same_verdict} of {len(rows)}, and docstrings on {same_docs}.")
    print("Methods:", dict(Counter(method for row in rows for method in row.fast.methods)))
    print("Device code:", dict(Counter(row.device_code for row in rows if row.device_code != "-")))
    print("Outputs:", dict(Counter(row.outputs for row in rows if row.outputs != "-")) or "not run")
    return same_verdict == same_docs == len(rows) and not any("DIFF" in row.device_code + row.outputs for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("solutions", nargs="+", metavar="SOLUTION[=PROBLEM]", help="a file, or a folder of them")
    parser.add_argument("--arch", default="9.0", help="the compute capability to build for (default: 9.0)")
    parser.add_argument("--jobs", type=int, default=1, help="solutions at a time (default: 1)")
    parser.add_argument("--outputs", action="store_true", help="also run both builds on the problem's seeded inputs")
    parser.add_argument("--work", type=Path, help="keep the builds here, and reuse the stock ones on the next run")
    options = parser.parse_args()
    pairs: dict[bytes, tuple[Path, Path | None]] = {}
    for argument in options.solutions:
        path, _, problem = argument.partition("=")
        if missing := [name for name in (path, problem) if name and not Path(name).exists()]:
            parser.error(f"{missing[0]} does not exist")
        for file in sorted(Path(path).rglob("*.py")) if Path(path).is_dir() else [Path(path)]:
            if b"load_inline" in (text := file.read_bytes()):
                pairs.setdefault(text, (file.resolve(), Path(problem or file).resolve() if options.outputs else None))
    if not pairs or options.jobs < 1:
        parser.error("give at least one file that calls load_inline, and at least one job")

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        options.work = (options.work or Path(scratch)).resolve()
        os.environ["HARNESS_CACHE_DIR"] = str(options.work / "toolkit")
        os.environ.update(toolchain.environment())
        print(toolchain.versions(), flush=True)
        env = {**os.environ, "HARNESS_CACHE_DIR": str(options.work / "set-up")}
        if subprocess.run([sys.executable, "-m", "harness.build.prepare"], env=env, cwd=sys.path[0]).returncode:
            return 1
        print("  stock   fast  ratio  stock/fast     method    device code  outputs    solution", flush=True)
        rows = [row for row in pool.map(lambda pair: compare(pair[0], pair[1], options), pairs.values()) if row]
    return 0 if rows and summarise(rows) else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
    else:
        sys.exit(main())
