"""A source with its own headers inlined, against what the preprocessor makes of the files themselves."""

import re
import subprocess

import pytest

from harness.build import inlining, toolchain
from harness.build.tokens import Unsupported

WHERE = "at __LINE__\n"
GUARDED = f"// licence\n#ifndef A_H\n#define A_H\na {WHERE}#if X\nx\n#else\nnot_x\n#endif\n#endif  // A_H\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return [f"-I{folder / 'first'}", f"-I{folder / 'second'}"]


def preprocessed(*arguments, **options):
    return re.findall(r"\S+", subprocess.check_output([*toolchain.cxx(), "-E", "-P", *arguments], text=True, **options))


@pytest.mark.parametrize(
    ("main", "files"),
    [
        ('#include "a.h"\n#include <a.h>\n#if 1\n#include "a.h"\n#endif', {"first/a.h": GUARDED}),
        ('#include "a.h"\n#include <a.h>', {"src/a.h": f"beside {WHERE}", "first/a.h": "first", "second/a.h": "no"}),
        ("#include <x.inc>\n#define V 2\n#include <x.inc>  // again", {"second/x.inc": f"V {WHERE}"}),
        (
            "#include <lib/a.h>\n#include <b.h>",
            {
                "second/lib/a.h": f'\ufeff#pragma once\r\n#include "../b.h"\r\na {WHERE}',
                "second/b.h": f'#pragma once\n#include "lib/a.h"\nb {WHERE}',
            },
        ),
        ("#include <a.h>\n#include <a.h>", {"first/a.h": "#ifndef A\n#define A\nonce\n#else\ntwice\n#endif"}),
        ("#include <a.h>\n#include <a.h>", {"first/a.h": "#ifndef A\n#define A\nonce\n#endif\nalways"}),
        ('/*\n#include "a.h"\n*/', {"src/a.h": "no"}),
    ],
)
def test_it_means_what_the_files_mean(tmp_path, main, files):
    flags = write(tmp_path, files | {"src/main.cpp": (main := f"{main}\nend {WHERE}")})
    text = inlining.inlined("main.cpp", main, tmp_path / "src", flags)
    assert preprocessed("-xc++", "-", input=text) == preprocessed(*flags, tmp_path / "src/main.cpp")


@pytest.mark.parametrize(
    ("main", "header"),
    [
        ("#ifdef X\n#include <a.h>\n#endif", "#pragma once"),
        ("#include <a.h>\n#undef A_H\n#include <a.h>", GUARDED),
        ("#include <a.h>", "#include_next <a.h>"),
        ("#include <a.h>", '#if __has_include("b.h")\n#endif'),
        ("#include <a.h>", "#define NAME <b.h>\n#include NAME"),
        pytest.param("#include <a.h>", "// a library\n" * 100_000, id="large"),
    ],
)
def test_what_might_change_meaning_is_not_inlined(tmp_path, main, header):
    with pytest.raises(Unsupported):
        inlining.inlined("main.cpp", main, None, write(tmp_path, {"first/a.h": header}))
