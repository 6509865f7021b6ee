"""Real builds through `intercept.install`, in the test's own process."""

import uuid
from types import SimpleNamespace

import pytest
import torch
from torch.utils import cpp_extension

from harness.build import intercept, toolchain
from harness.build.outcome import CompileError

needs_nvcc = pytest.mark.skipif(toolchain.cuda_home() is None or not torch.version.cuda, reason="needs nvcc")
IMPORTS = "from torch.utils.cpp_extension import load, load_inline\n"


def run(source, **options):
    """Execute a solution as a new worker would. The result holds its names, its builds and the hooks' calls."""
    result = SimpleNamespace(builds=[], starts=[], error=None)
    settings = {"filename": "/somewhere/mine.py", "arch": "9.0", "stock": False, "lineinfo": False, "timeout_s": 600}
    with pytest.MonkeyPatch.context() as patch:
        for name in ("load", "load_inline"):
            patch.setattr(cpp_extension, name, getattr(cpp_extension, name))
        hooks = {"on_start": lambda: result.starts.append(True), "on_end": result.builds.append}
        intercept.install(source=IMPORTS + source, **hooks, **{**settings, **options})
        try:
            exec(IMPORTS + source, vars(result))
        except CompileError as error:
            result.error = error
    return result


def line_of(source, text):
    return (IMPORTS + source).partition(text)[0].count("\n") + 1


def tiny(body="return PyLong_FromLong(7);", name=None, extra=""):
    """An extension on Python's C API alone, which compiles in a fraction of a second."""
    return f'''
code = """
#include <Python.h>
{extra}
static PyObject* answer(PyObject*, PyObject*) {{ {body} }}
static PyMethodDef methods[] = {{{{"answer", answer, METH_NOARGS}}, {{}}}};
static PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "tiny", nullptr, -1, methods}};
#define JOIN(a, b) a##b
#define INIT(name) JOIN(PyInit_, name)
PyMODINIT_FUNC INIT(TORCH_EXTENSION_NAME)() {{ return PyModule_Create(&definition); }}
"""
ext = load_inline("{name or "x" + uuid.uuid4().hex}", code, no_implicit_headers=True)
'''
