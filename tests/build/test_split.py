"""The decisions behind the fast routes, and the reading of compilers' output. Nothing is compiled here."""

import ast
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.build import diagnostics, names, sharing, toolchain
from harness.build.flags import host_flags
from harness.build.locate import SourceMap
from harness.build.macros import with_declarations_expanded
from harness.build.recipe import Recipe, Unit, portable
from harness.build.split import Split
from harness.build.syntax import Source
from harness.build.tokens import Unsupported, lex
from harness.record import KernelResources

KERNEL = "__global__ void k(float* x) { x[0] = 1; }\n"
SOURCE = """#include <torch/extension.h>
#include <mma.h>
#include <vector>
using namespace nvcuda;
#define CHECK(x) TORCH_CHECK(x.is_cuda(), "{ not a brace")
#define LAUNCH(n) fill<n><<<1, \\
    n>>>(p)
enum Mode { kSlow, kFast };
static int calls = 0;
__device__ __forceinline__ float square(float x) { return x * x; }  // } nor this
template <int N, Mode M = kFast> __global__ void fill(float* x) {
#define INNER 3
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = square(i);
}
void host(torch::Tensor t) {
    CHECK(t);
    float* p = t.data_ptr<float>() + INNER + calls++;
    if (p) fill<(8 > 4)><<<dim3(1, 2), 64 >> 1>>>(p); else LAUNCH(2);
}
"""


def test_each_half_gets_only_its_own():
    split = Split(Source(SOURCE))
    device = split.device(["void fill<2, (Mode)1>(float*)"])
    for text in ("torch/", "torch::", "<vector>", "calls", "void host"):
        assert text not in device
    for text in ("<mma.h>", "square(i)", "#pragma unroll", "(float*) = fill<2, (Mode)1>;"):
        assert text in device
    for text in ("<<<", "square", "mma.h", "nvcuda", "#pragma", "extension.h"):
        assert text not in split.host
    for text in (
        "enum Mode",
        "#define INNER 3",
        "static int calls",
        "(dim3(1, 2), 64 >> 1) ? (void)0 : fill<(8 > 4)>(p))",
    ):
        assert text in split.host


def test_kernels_keep_their_line_numbers():
    lines = Split(Source(SOURCE)).device().partition("#line 1\n")[2].split("\n")
    assert all(line in ("", original) for line, original in zip(lines, SOURCE.split("\n"), strict=False))


def test_a_longer_kernel_leaves_the_host_half_alone_unless_it_quotes_lines():
    longer = SOURCE.replace("    for (int i", "    x[0] = 0;\n\n    for (int i")
    assert Split(Source(longer)).host == Split(Source(SOURCE)).host
    quoting = longer + "int where() { return __LINE__; }"
    assert Split(Source(quoting)).host.partition("#line 1\n")[2].count("\n") == quoting.count("\n")


@pytest.mark.parametrize(
    "text",
    [
        KERNEL + "void f() { k(nullptr); }",
        KERNEL + "void g(float*) {} void f() { g<<<1, 1>>>(nullptr); }",
        KERNEL + "void f(S s) { auto p = k; s.p<<<1, 1>>>(nullptr); }",
        KERNEL + "void f() { from_a_header<<<1, 1>>>(nullptr); }",
        "#define METHOD __device__ P() {}\nstruct P { METHOD }; void f() { P p; }",
        KERNEL + "void f() { k<<<1, 1> > >(nullptr); }",
        KERNEL + "#define RUN(x) x\nvoid f() { RUN(k<<<1, 1>>>(nullptr)); }",
        KERNEL + "void f() { __shared__ float s[2]; }",
        KERNEL + "void f() { thrust::sort(a, b); }",
        KERNEL + "#ifdef __CUDACC__\nvoid f() {}\n#endif",
        "__device__ int d(int); int f() { return d(1); }",
        "float h(float x) { return x; } __global__ void k(float* x) { x[0] = h(1); }",
        "__constant__ float c[2]; void f(float* x) { cudaMemcpyToSymbol(c, x, 8); }",
        "__global__ void k(torch::PackedTensorAccessor32<float, 1> x) {}",
        "struct P { int a; __device__ P() {} }; void f() { P p; }",
        "#define MAKE(name) __global__ void name() {}\nMAKE(k)",
        "template <int N> __global__ void k() {} template <> __global__ void k<1>() {}",
        "void f() { {",
    ],
)
def test_what_might_change_meaning_is_not_split(text):
    with pytest.raises(Unsupported):
        Split(Source(text))


@pytest.mark.parametrize(
    "host",
    ["void f() { auto p = k; p<<<1, 2>>>(x); }", "template <class K> void f(K p, float* x) { p<<<1, 2>>>(x); }"],
)
def test_a_kernel_may_be_launched_through_a_local_pointer(host):
    assert "(__cudaPushCallConfiguration(1, 2) ? (void)0 : p(x))" in Split(Source(KERNEL + host)).host


def test_a_kernel_may_use_a_macro_that_declares_shared_memory():
    split = Split(Source("#define STAGE do { __shared__ int s[2]; } while (0)\n__global__ void k() { STAGE; }"))
    assert "{ STAGE; }" in split.device()


MAKE = "#define MAKE(T, N) \\\n  __global__ void k_##N(T* x) { x[0] += N; x[1] -=-N; printf(#T #N); } // twice\n"


@pytest.mark.parametrize(
    ("text", "kernels"),
    [
        (MAKE + "MAKE(float, 8)\nMAKE(unsigned  int,\n 16) int line = __LINE__;", {"k_8", "k_16"}),
        (MAKE + "#define BOTH(T) MAKE(T, 1) MAKE(T, 2)\nnamespace a::b { BOTH(3) }", {"k_1", "k_2"}),
        (MAKE + "MAKE(int, 1)\n#undef MAKE\n#define MAKE() __global__ void other() {}\nMAKE()", {"k_1", "other"}),
        ('#define ONE __global__ void one() { f(a, b); }\nextern "C" { ONE }', {"one"}),
        ("#define K(name, step) __global__ void name(int i) { i = 1-step; }\nK(a, -1) K(b, g(1, 2))", {"a", "b"}),
        (MAKE + "#define EIGHT 8\n#define OUTER(N) MAKE(int, N)\nOUTER(EIGHT)", None),
        ("#define TWO a, b\n#define F(x, y) x\n#define K(z) __global__ void k() { F(z); }\nK(TWO)", None),
        ("#define K(...) __global__ void k(__VA_ARGS__) {}\nK(int a)", None),
        ("#ifdef X\n#define K __global__ void a() {}\n#else\n#define K __global__ void b() {}\n#endif\nK", None),
    ],
)
def test_a_macro_that_defines_kernels_is_expanded_as_the_preprocessor_does_it(text, kernels):
    def preprocessed(text):
        output = subprocess.check_output([*toolchain.cxx(), "-E", "-P", "-xc++", "-"], input=text, text=True)
        return [token.text for token in lex(output)], "--1" in output

    source = with_declarations_expanded(Source(text))
    assert preprocessed(source.text) == preprocessed(text)
    if kernels:
        assert Split(source).kernel_names == kernels
    else:
        with pytest.raises(Unsupported):
            Split(source)


@given(st.data())
def test_mangled_source_is_split_or_refused(data):
    start = data.draw(st.integers(0, len(SOURCE)))
    junk = data.draw(st.sampled_from(["", "}", "<", "(", '"', "/*", "<<<", "template", "#"]))
    text = SOURCE[:start] + junk + SOURCE[start + data.draw(st.integers(0, 30)) :]
    try:
        split = Split(with_declarations_expanded(Source(text)))
    except (Unsupported, IndexError):  # both send the source to the stock build
        return
    assert split.host.startswith("#")


def test_names_that_only_the_full_header_declares():
    files = names.by_file(
        '# 1 "small.h"\nnamespace at { namespace cuda { int stream(); } }\nnamespace torch { int empty(int n); }\n'
        '# 1 "large.h"\nnamespace torch::cuda { void synchronize(); }\n'
        "namespace torch { using at::Tensor; int load(); }\n"
        'extern "C" { typedef int (*getter)(void* self); }\n'
    )
    hidden = names.missing(files, {"SMALL", "LARGE"}, {"small.h"}, {"SMALL"})

    def touched(text):
        source = Source(text)
        return hidden.used_by(source.words(source.code), source.declarations, [])

    assert touched("torch::Tensor f(int self) { return torch::empty(SMALL).load(at::cuda::stream()); }") == set()
    assert touched("int getter = LARGE; void f() { torch::cuda::stream(); }") == {"getter", "LARGE", "cuda"}
    assert touched("using namespace torch; int f() { return load(); }") == {"load"}


def cuda_unit(*flags):
    return Unit("cuda.cu", "", True, ("nvcc",), ("-std=c++17", *flags), "")


def test_host_flags_follow_nvcc():
    flags = host_flags(
        cuda_unit("-O3", "--use_fast_math", "-Xptxas", "-O1", "-Xcompiler", "-fopenmp,-Wall", "-D", "N=2")
    )
    assert flags.all == ("-std=c++17", "-fPIC", "-O3", "-fopenmp", "-DN=2", "-Wall")


@pytest.mark.parametrize(
    "flag", ["-rdc=true", "-G", "-Werror", "-Xcudafe=--c99", "--default-stream=per-thread", "-D_GLIBCXX_DEBUG"]
)
def test_an_unknown_flag_goes_to_the_stock_build(flag):
    with pytest.raises(Unsupported):
        host_flags(cuda_unit(flag))


def is_shared(*flags):
    unit = Unit("cuda.cu", "", True, (f"{toolchain.cuda_home()}/bin/nvcc",), flags, "")
    return sharing.is_shareable(Recipe("name", (unit,), (), True, False))


@pytest.mark.parametrize(
    "flags",
    [
        "--ptxas-options=-v,--register-usage-level=10 -Xptxas --opt-level=3",
        "-gencode arch=compute_90a,code=[sm_90a,compute_90a] -t4 --split-compile 0",
        "-Xcudafe --diag_suppress=177 --diag-suppress=550,177 -Xfatbin -compress-all",
        "--std c++17 -D N=2 -U M -lcuda --resource-usage",
    ],
)
def test_the_flags_of_tuned_kernels_keep_a_build_fast_and_shared(flags):
    assert host_flags(cuda_unit(*flags.split())).standard == "-std=c++17" and is_shared(*flags.split())


@pytest.mark.parametrize(
    "flags", ["-Xcudafe --gen_c_file_name=a", "-Xfatbin --create=a", "-D a`b`", "-Xptxas -o=a", "-lib"]
)
def test_a_flag_that_may_write_or_run_something_is_not_shared(flags):
    assert not is_shared(*flags.split())


def test_keys_name_no_folder():
    one, other = (portable(["-isystem", f"{root}/include", f"-L{root}/lib", "-O3"]) for root in ("/a", "/b c"))
    assert one == other != portable(["-isystem", "/a/include", "-L/a/lib", "-O2"])


@pytest.mark.parametrize(
    "python",
    [
        'text = r"""\nint f() {\n  printf("a\\n");\n  return WRONG;\n}\n"""',
        'text = """int f() {\n  printf("a\\\\n"); \\\n  int b;\n  return WRONG;\n}"""',
        'text = ("int f() {\\n"\n        "  int b;\\n  return WRONG;\\n"\n        "}")',
        'n = 4\ntext = f"""\nint f() {{\n  int a[{n}];\n  return WRONG + {n * 1000};\n}}\n"""',
        'tail = """\n  return WRONG;\n}\n"""\nhead = """\nint f() {\n"""\ntext = head + tail',
        'other = """\nint g() {\n  return  WRONG;\n}"""\ntext = """\nint f() {\n  return WRONG;\n}"""',
        '"é"; text = "\\n".join([\n    "int f() {",\n    "  return WRONG;",\n    "}",\n])',
    ],
)
def test_an_error_is_placed_on_its_python_line(python):
    values = {}
    exec(compile(ast.parse(python), "mine.py", "exec"), values)
    text = "#include <torch/types.h>\n" + values["text"]
    line = text.partition("WRONG")[0].count("\n") + 1
    log = f'$ nvcc -c cuda.cu\ncuda.cu(1): warning #177-D: error: no\ncuda.cu({line}): error: "WRONG" is undefined\n'
    expected = python.rpartition("WRONG")[0].count("\n") + 1
    summary = diagnostics.summarise(log, {"cuda.cu": text}, SourceMap(python, "/x/mine.py"))
    assert summary == f'mine.py:{expected}: error: "WRONG" is undefined'


@pytest.mark.parametrize(
    ("log", "summary"),
    [
        ("main.cpp:2:5:   required from here\n/usr/x.h:9:1: error: no match", "mine.py:3: error: no match (in x.h:9)"),
        ("/usr/x.h(9): error: bad\n    detected during f at line 2 of main.cpp", "mine.py:3: error: bad (in x.h:9)"),
        ("main.cpp:3:9: error: 'gone' was not declared", "mine.py:5: error: 'gone' was not declared"),
        ("$ nvcc -x\nnvcc fatal   : Unknown option '-x'", "mine.py: error: Unknown option '-x'"),
        ("/usr/bin/ld: cannot find -lfoo\ncollect2: error: ld returned 1", "mine.py: error: cannot find -lfoo"),
    ],
)
def test_errors_outside_the_users_text(log, summary):
    python = 'text = """\nint a;\nint b = f(a);"""\nload_inline("x", text,\n  functions=["gone"])'
    units = {"main.cpp": 'int a;\nint b = f(a);\nm.def("gone", gone, "gone");'}
    assert diagnostics.summarise(log, units, SourceMap(python, "mine.py")) == summary


def test_kernel_resources():
    log = """ptxas info    : Compiling entry function '_Z1kIiEvPT_' for 'sm_90'
ptxas info    : Function properties for _Z1kIiEvPT_
    64 bytes stack frame, 48 bytes spill stores, 52 bytes spill loads
ptxas info    : Used 32 registers, used 1 barriers, 64 bytes cumulative stack size, 1024 bytes smem
ptxas info    : Compiling entry function 'plain' for 'sm_90'
ptxas info    : Used 8 registers, used 0 barriers
"""
    assert diagnostics.kernels(log) == [
        KernelResources("k<int>(int*)", 32, 48, 1024),
        KernelResources("plain", 8, 0, 0),
    ]
