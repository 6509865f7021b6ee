"""The routes that a build takes. Only the unoptimised precompiled header is made, to keep them quick."""

import re
import subprocess
import sys
import uuid
import warnings
from pathlib import Path

import pytest
import torch

from harness.build import intercept, sharing, toolchain
from harness.build.objects import Compiler
from harness.build.outcome import CompileError

from inline_builds import line_of, needs_nvcc, run
from texts import ROOT

UNCACHED = f"// {uuid.uuid4()}"  # a source with it is in no cache that an earlier run left
FUNCTIONS = """
torch::Tensor scale(const torch::Tensor& x, double by, bool negate) { return x * (negate ? -by : by); }
int64_t count(std::vector<int64_t> sizes, torch::IntArrayRef more, int step) { return (sizes.size() + more[0]) * step; }
std::tuple<torch::Tensor, torch::Tensor> pair(torch::Tensor x, c10::optional<torch::Tensor> y) {
    return {x, y.value_or(x)};
}
std::vector<torch::Tensor> twice(std::vector<torch::Tensor> xs) { return {xs.at(0), xs.at(0)}; }
void complain(std::string kind) {
    if (kind == "warn") { TORCH_WARN("careful"); return; }
    TORCH_CHECK_INDEX(kind != "index", "no such place");
    if (kind == "std") throw std::invalid_argument("bad");
    TORCH_CHECK(false, "kind ", kind);
}
float half_of(float x) { return x / 2; }
"""
FUNCTIONS += f"{UNCACHED}\n"
X = torch.arange(3.0)
CALLS = [
    *[("scale", X, 2, False), ("scale", X, 0.5, 1), ("scale", X, torch.tensor(2.0), None), ("scale", 1.0, 2, False)],
    *[("scale", X), ("scale", None, 1, True), ("count", (1, 2), X.shape, 2), ("count", [1], [1], 1.5)],
    *[("count", [1], [1], 2**40), ("count", "ab", [1], 1), ("pair", X, None), ("pair", X, -X), ("twice", [X])],
    *[("twice", []), ("complain", "warn"), ("complain", "index"), ("complain", "std"), ("complain", b"other")],
    *[("half_of", 0.1), ("half_of", True), ("half_of", "1")],
]


def behaviour(module):
    seen = []
    for name, *arguments in CALLS:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                outcome = getattr(module, name)(*arguments)
            except Exception as error:
                outcome = error
        function = getattr(module, name)
        seen.append(
            (repr(outcome), [str(w.message).split(" (")[0] for w in caught], function.__doc__, function.__name__)
        )
    return seen


@pytest.mark.slow
def test_an_error_behind_the_precompiled_header_quotes_the_users_line():
    source = "code = 'int first;\\nint f() { return nowhere; }'\nload_inline('quoted', code, functions='f')"
    assert re.findall(r"^ +\d+ \| +(.*)", run(source).error.log, re.MULTILINE) == ["int f() { return nowhere; }"]


@pytest.mark.slow
def test_light_bindings_behave_as_pybind11_does(commands):
    names = {name: f"About {name}." for name, *_ in CALLS}
    light = run(f"ext = load_inline('light', {FUNCTIONS!r}, functions={names!r})")
    assert any(part.endswith("binder.o") for part in commands[-1])
    real = run(f"ext = load_inline('real', {FUNCTIONS + 'py::object* needs_pybind11;'!r}, functions={names!r})")
    assert not any(part.endswith("binder.o") for part in commands[-1])
    assert [result.builds[0].method for result in (light, real)] == ["pch", "pch"]
    assert behaviour(light.ext) == behaviour(real.ext)
    assert (light.ext.__name__, light.ext.scale(X, 2, True).tolist()) == ("light", [0, -2, -4])
    with pytest.raises(IndexError, match="no such place"):
        light.ext.complain("index")


KERNELS = '''
cuda = r"""
#include <torch/extension.h>
#include <cuda_runtime.h>
constexpr int kBlock = 128;
struct Shift { float by; __device__ float operator()(float x) const { return x + by + 0 * threadIdx.x; } };
__host__ __device__ int blocks(int n) { return (n + kBlock - 1) / kBlock; }

namespace {
template <typename T, int Step>
__global__ void __launch_bounds__(kBlock) shift(T* x, int n, const __grid_constant__ Shift f) {
    int i = blockIdx.x * kBlock + threadIdx.x;
    if (i < n) x[i] = f(x[i]) * Step;
}
}
static __global__ void reverse(float* x, int n) {
    __shared__ float tile[kBlock];
    tile[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = tile[n - 1 - threadIdx.x];
}
torch::Tensor both(torch::Tensor x, double by) {
    int n = x.numel();
    AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "shift", [&] {
        shift<scalar_t, 2><<<blocks(n), kBlock>>>(x.data_ptr<scalar_t>(), n, Shift{float(by)});
    });
    cudaFuncSetAttribute(reverse, cudaFuncAttributeMaxDynamicSharedMemorySize, 16);
    reverse<<<1, min(n, kBlock), 16>>>(x.data_ptr<float>(), n);
    return x;
}
"""
ext = load_inline("kernels", "torch::Tensor both(torch::Tensor x, double by);", cuda, functions=["both"])
'''


@pytest.mark.slow
@needs_nvcc
def test_templates_are_split_and_an_edit_rebuilds_only_the_kernels(commands):
    first = run(KERNELS)
    build = first.builds[0]
    assert (build.method, build.cuda) == ("split", True)
    assert {kernel.name.partition(">(")[0]: kernel.shared_bytes for kernel in build.kernels} == {
        "(anonymous namespace)::shift<c10::Half, 2": 0,
        "(anonymous namespace)::shift<double, 2": 0,
        "(anonymous namespace)::shift<float, 2": 0,
        "reverse(float*, int)": 512,
    }
    assert all(kernel.registers > 0 for kernel in build.kernels)

    commands.clear()
    new_line = f"    if (n < 0) return;  {UNCACHED}\n"
    edited = KERNELS.replace("    __syncthreads();\n", f"    __syncthreads();\n{new_line}")
    intercept._keys_by_name.pop("kernels")  # as in a new worker, where the name is free
    assert run(edited).builds[0].key != build.key
    assert [Path(command[0]).name == "nvcc" or "-shared" in command for command in commands] == [True, True]


# Stands in for the CUDA runtime: prints each launch's grid, block, shared bytes and second argument.
RECORDER = r"""
#include <stdio.h>
struct dim3 { unsigned x, y, z; };
static dim3 grid, block;
static size_t shared;
extern "C" {
int __wrap___cudaPushCallConfiguration(dim3 g, dim3 b, size_t s, void*) { grid = g; block = b; shared = s; return 0; }
int __wrap___cudaPopCallConfiguration(dim3* g, dim3* b, size_t* s, void*) {
    *g = grid; *b = block; *s = shared; return 0;
}
int __wrap___cudaGetKernel(void*, void*) { return 0; }
int __wrap___cudaLaunchKernel(void*, dim3 g, dim3 b, void** arguments, size_t s, void*) {
    return dprintf(1, "launch %u %u %zu %d\n", g.x, b.x, s, *(int*)arguments[1]) < 0;
}
}
"""


@pytest.mark.slow
@needs_nvcc
@pytest.mark.skipif(toolchain.nvcc_release() < (13, 0), reason="stands in for CUDA 13's runtime")
def test_split_launches_reach_the_runtime(tmp_path, capfd):
    recorder = str(tmp_path / "recorder.o")
    subprocess.run(
        [*toolchain.cxx(), "-fPIC", "-xc++", "-c", "-", "-o", recorder], input=RECORDER, text=True, check=True
    )
    flags = [recorder, *(f"-Wl,--wrap={name}" for name in re.findall(r"__wrap_(\w+)", RECORDER))]
    source = KERNELS.replace('["both"]', f'["both"], extra_ldflags={flags!r}').replace('"kernels"', '"recorded"')
    run(source).ext.both(torch.zeros(300), 1.0)
    assert re.findall(r"launch (.*)", capfd.readouterr().out) == ["3 128 0 300", "1 128 16 300"]


@pytest.mark.gpu
def test_split_kernels_run():
    x = torch.arange(8.0, device="cuda")
    ext = run(KERNELS.replace('"kernels"', '"running"'), arch="{}.{}".format(*torch.cuda.get_device_capability())).ext
    assert ext.both(x.clone(), 1.0).tolist() == ((x + 1) * 2).flip(0).tolist()


PLAIN_CUDA = '''
cuda = """
#define TWICE(x) \\\\
    (2 * (x))
__global__ void store(float* x) {
    x[threadIdx.x] = TWICE(x[0]);
}
"""
ext = load_inline("lines", "", cuda, no_implicit_headers=True, is_python_module=False, extra_cuda_cflags=["-keep"])
'''


@needs_nvcc
def test_line_info_names_the_python_file(commands):
    result = run(PLAIN_CUDA.replace("x[0]);", f"x[0]);  {UNCACHED}"), lineinfo=True)
    objects = [part for part in commands[-1] if part.endswith("unit.o")]
    ptx = (Path(objects[-1]).parent / "cuda.ptx").read_text()
    assert result.builds[0].method == "plain"
    assert '.file\t1 "/somewhere/mine.py"' in ptx
    assert f".loc\t1 {line_of(PLAIN_CUDA, 'x[threadIdx.x]')} " in ptx


@pytest.mark.slow
@needs_nvcc
def test_what_cannot_be_split_is_compiled_without_the_front_end(monkeypatch):
    class Reached(Exception):
        pass

    def compile_(self, unit, method, **options):
        if unit.cuda:  # a real run would take a minute
            raise Reached(method, unit.text)
        return original(self, unit, method, **options)

    original = Compiler.compile
    monkeypatch.setattr(Compiler, "compile", compile_)
    cuda = "#include <torch/extension.h>\n__global__ void k(torch::PackedTensorAccessor32<float, 1> x) {}"
    with pytest.raises(Reached) as reached:
        run(f"load_inline('accessor', '', {cuda!r}, is_python_module=False)")
    method, text = reached.value.args
    assert method == "trimmed"
    assert text.endswith(cuda.replace("extension.h", "types.h"))


@needs_nvcc
def test_a_source_for_sm_90a_is_compiled_for_that_alone():
    cuda = '__global__ void k() { asm volatile("wgmma.fence.sync.aligned;"); }'
    options = "extra_cuda_cflags=['-gencode=arch=compute_90a,code=sm_90a'], no_implicit_headers=True"
    result = run(f"load_inline('hopper', '', {cuda!r}, {options}, is_python_module=False)")
    assert result.error is None and result.builds[0].kernels


class Recipes(intercept.Builder):
    """Keeps each recipe, and compiles nothing."""

    def __init__(self):
        self.seen = []

    def obtain(self, recipe, *_):
        self.seen.append(recipe)
        raise CompileError("not built")


def recipe_of(source, **options):
    run(source, builder=(builder := Recipes()), **options)
    return builder.seen[0]


@needs_nvcc
@pytest.mark.parametrize(
    ("inherited", "statement", "targets"),
    [
        ("9.0a", "os.environ[NAME] = '9.0a'", {"sm_90a"}),
        ("8.0", "os.environ[NAME] = '8.0'", {"sm_80"}),
        ("8.0", "os.environ.setdefault(NAME, '9.0a')", {"sm_90a"}),
        ("9.0a", "os.environ[NAME] = '9.0'", {"sm_90"}),
        ("8.0;9.0a 10.0a", "", {"sm_90a"}),
        ("9.0a+PTX", "os.environ[NAME] = 'native'", {"sm_90a", "compute_90a"}),
        ("8.0 10.0a", "", {"sm_90", "compute_90"}),
    ],
)
def test_the_solutions_target_holds_and_so_does_an_inherited_a_target(monkeypatch, inherited, statement, targets):
    monkeypatch.setenv(name := "TORCH_CUDA_ARCH_LIST", inherited)
    recipe = recipe_of(f"import os\nNAME = {name!r}\n{statement}\nload_inline('targets', '', '// nothing')")
    assert set(re.findall(r",code=(\w+)", " ".join(recipe.units[1].flags))) == targets


def with_folders(folders, ldflags=()):
    options = f"extra_include_paths={list(map(str, folders))!r}, extra_ldflags={list(map(str, ldflags))!r}"
    return recipe_of(f"load_inline('folders', '', '#include <cub/version.cuh>', {options})")


@needs_nvcc
def test_a_folder_that_changes_nothing_leaves_the_build_shared(tmp_path):
    (tmp_path / "unused.h").touch()
    (tmp_path / "link").symlink_to(toolchain.cuda_home() / "bin")
    toolkit = (tmp_path / "link").resolve().parent
    idle = [tmp_path, "/usr/local/cuda-0.0/include", "/opt/no/cutlass/include", "/usr/include"]
    assert with_folders(idle, [f"-L{tmp_path}", "-L/opt/no/stubs", "-L/usr/lib"]).key == with_folders([]).key
    folders = [folder for folder in (toolkit / "include", toolkit / "include/cccl") if folder.is_dir()]
    assert sharing.is_shareable(with_folders(folders, [f"-L{toolkit}/lib64", "-lcuda"]))


@needs_nvcc
@pytest.mark.parametrize("name", ["cuda_fp16.h", "vector", "c10/macros/Macros.h", "cudnn.h"])
def test_a_header_that_only_torchs_own_would_include_is_in_the_key(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    keys = {with_folders([]).key}
    for text in ("// one", "// two"):
        (tmp_path / name).write_text(text)
        keys.add((recipe := with_folders([tmp_path])).key)
        assert all(f"-I{tmp_path}" in unit.flags for unit in recipe.units) and not sharing.is_shareable(recipe)
    assert len(keys) == 3


@needs_nvcc
def test_a_folder_with_a_linked_library_is_kept(tmp_path):
    (tmp_path / "libmine.a").touch()
    recipe = with_folders([], [f"-L{tmp_path}", "-lmine"])
    assert f"-L{tmp_path}" in recipe.link_flags and not sharing.is_shareable(recipe)


@pytest.mark.slow
@needs_nvcc
def test_a_source_with_headers_of_its_own_is_split_and_sees_each_change(tmp_path):
    (tmp_path / "tile.cuh").write_text(
        '#pragma once\n#include <torch/extension.h>\n#include "size.h"\n'
        "__global__ void fill(float* y) { __shared__ float tile[SIZE]; tile[(int)y[1]] = 1; y[0] = tile[(int)y[2]]; }\n"
    )
    source = f'''
cuda = """
#include "tile.cuh"
#include <size.h>
int size() {{ return SIZE; }}
void launch(torch::Tensor x) {{ fill<<<1, 1>>>(x.data_ptr<float>()); }}
"""
ext = load_inline("own", "int size();", cuda, functions="size", extra_include_paths=[{str(tmp_path)!r}])
'''
    for size in (8, 16):
        (tmp_path / "size.h").write_text(f"#ifndef SIZE_H\n#define SIZE_H\nconstexpr int SIZE = {size};\n#endif\n")
        result = run(source)
        (build,) = result.builds
        assert (build.method, result.ext.size(), build.kernels[0].shared_bytes) == ("split", size, 4 * size)
    assert sharing.is_shareable(recipe_of(source))
    broken = source.replace("return SIZE", "return nowhere")
    assert run(broken).error.summary.startswith(f"mine.py:{line_of(broken, 'nowhere')}: error: ")


@pytest.mark.slow
@needs_nvcc
def test_the_precompiled_header_hides_no_missing_include():
    source = '''
cuda = """
__global__ void nothing() {}
void launch() {
    nothing<<<1, 1, 0, at::cuda::getCurrentCUDAStream()>>>();
}
"""
ext = load_inline("no_include", "void launch();", cuda, functions="launch")
'''
    error = run(source).error
    assert error.summary.startswith(f"mine.py:{line_of(source, 'at::cuda')}: error: ")
    assert "getCurrentCUDAStream" in error.summary


@pytest.mark.slow
@needs_nvcc
@pytest.mark.parametrize(
    ("kernel", "host", "by_stock"),
    [
        ("int i = 0; int i = 1;", "", False),
        ("y[0] = nowhere;", "", False),
        ("", "x.no_such_method();", False),
        ("", "int n = x.size(0) int m;", False),
        ("", "std::vector<int> sizes = x.sizes();", True),
    ],
)
def test_the_stock_command_runs_only_where_a_fast_route_could_be_the_cause(monkeypatch, kernel, host, by_stock):
    methods, compile_ = [], Compiler.compile
    spy = lambda self, unit, method, **options: methods.append(method) or compile_(self, unit, method, **options)  # noqa: E731
    monkeypatch.setattr(Compiler, "compile", spy)
    source = f'''
cuda = """
__global__ void fill(float* y) {{ {kernel} }}  // here {UNCACHED}
void launch(torch::Tensor x) {{ {host} fill<<<1, 1>>>(x.data_ptr<float>()); }}
"""
ext = load_inline("faulty", "void launch(torch::Tensor x);", cuda, functions="launch")
'''
    error = run(source).error
    assert error.summary.startswith(f"mine.py:{line_of(source, '// here') + (not kernel)}: error: ")
    assert ("stock" in methods) == by_stock


@pytest.mark.slow
@needs_nvcc
@pytest.mark.parametrize(
    "wrong",
    [
        "C10_CUDA_KERNEL_LAUNCH_CHECK();",
        "fill<<<1, nowhere>>>(x.data_ptr<float>());",
    ],
)
def test_an_error_in_split_host_code_is_cited_and_quoted_as_the_user_wrote_it(wrong):
    source = f'''
cuda = """
__global__ void fill(float* y) {{
    int i = threadIdx.x;

    y[i] = 1;
    y[i + 1] = 2;
}}
void launch(torch::Tensor x) {{
    int n = x.numel();
    {wrong}
    n += 1;
}}
"""
ext = load_inline("late_error", "void launch(torch::Tensor x);", cuda, functions="launch")
'''
    error = run(source).error
    assert error.summary.startswith(f"mine.py:{line_of(source, wrong)}: error: ")
    assert "torch.h -x c++" in error.log  # from the split route, and not from the stock command
    assert re.findall(r"^ +\d+ \| +(.*)", error.log, re.MULTILINE) == [wrong]


@needs_nvcc
def test_the_toolkit_has_what_torch_needs():
    script = "import sys, harness.build.toolchain as t; print(t.environment()['CUDA_HOME'], 'torch' in sys.modules)"
    home, imported = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).rsplit(maxsplit=1)
    assert imported == "False"
    for file in ("bin/nvcc", "include/cuda_runtime.h", "include/cublas_v2.h", "lib64/libcudart.so"):
        assert (Path(home) / file).exists()
