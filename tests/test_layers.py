"""The package's layers, as docs/architecture.md shows them, and the imports that users rely on."""

import ast
import graphlib
import subprocess
import sys
from importlib import import_module

import pytest

from texts import ROOT

ROWS = [
    {"cli", "rewards", "testing", "functions", "models"},
    {"service"},
    {"schedule", "report"},
    {"results", "engine"},
    {"sources", "build"},
    {"system"},
]  # the modules at the root, `record` and `popcorn_pri` come last
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "harness").rglob("*.py")
}


def imports(module):
    """Every module that it imports anywhere, inside functions too."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            found |= {full if (full := f"{node.module}.{a.name}") in FILES else node.module for a in node.names}
    return found


IMPORTS = {module: imports(module) for module in FILES if module != "harness"}


def package(module):
    return module.split(".")[1]


def row(module):
    return next((number for number, names in enumerate(ROWS) if package(module) in names), len(ROWS))


def test_every_folder_has_a_row():
    folders = {package(module) for module, path in FILES.items() if path.parent != ROOT / "harness"}
    assert folders - set().union(*ROWS) == {"popcorn_pri", "record"}


def test_the_root_has_at_most_ten_modules():
    assert len(list((ROOT / "harness").glob("*.py"))) <= 10


def test_every_import_of_the_package_exists():
    assert {name for imported in IMPORTS.values() for name in imported if name.startswith("harness")} <= FILES.keys()


def test_a_package_imports_only_from_the_rows_below():
    upward = [
        (module, other)
        for module, imported in IMPORTS.items()
        for other in imported & IMPORTS.keys()
        if package(other) != package(module) and row(other) <= row(module) and row(other) < len(ROWS)
    ]
    assert upward == [("harness.testing", "harness.functions.asserting")]  # which only gives it its public name


def test_no_files_import_each_other_in_a_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= IMPORTS.keys()


def test_few_packages_import_torch():
    users = {package(module) for module, imported in IMPORTS.items() if "torch" in {i.split(".")[0] for i in imported}}
    assert users == {"engine", "build", "popcorn_pri", "functions", "models"}


def test_importing_the_callers_modules_loads_no_slow_library():
    upper = [module for module in IMPORTS if package(module) not in ("engine", "build", "popcorn_pri", "models")]
    upper.remove("harness.functions.callables")
    code = f"import sys, {', '.join(m for m in upper if '.ray' not in m)}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"torch", "pandas", "matplotlib"} & set(loaded)


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("harness", "Evaluator HarnessError Record Settings UsageError Verdict eval_kernel_against_ref"),
        ("harness.popcorn_pri", "jitter_int"),
        ("harness.job", "Job Source digest"),
        ("harness.settings", "Settings DEVICES MODES PRECISIONS"),
        ("harness.errors", "HarnessError UsageError"),
        ("harness.results.store", "Store"),
        ("harness.cli.main", "main"),
        ("harness.build.prepare", "main"),
        ("harness.report.chart", "main"),
    ],
)
def test_released_imports_keep_working(module, names):
    assert all(hasattr(import_module(module), name) for name in names.split())


def test_a_verdict_is_its_own_text():
    verdict = import_module("harness").Verdict.NEEDS_GPU
    assert str(verdict) == f"{verdict}" == f"{verdict:s}" == verdict == "needs_gpu"
