import codecs
import os

import pytest

from harness import limits
from harness.sources.reading import read_source, source_from_text

from texts import ROOT

CLEAN = '# café\nimport torch\n\n\nclass ModelNew(torch.nn.Module):\n    note = "é"\n'


def read(folder, data, name="solution.py"):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_source(folder / name)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        codecs.BOM_UTF8 + CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.encode() + b"\x1a",
    ],
    ids=range(10),
)
def test_encodings_and_line_ends_give_the_clean_text(tmp_path, data):
    source = read(tmp_path, data, "mon été.py")
    assert (source.name, source.text, source.fault) == ("mon été", CLEAN, "")


@pytest.mark.parametrize("first", ["", "#!/usr/bin/env python\r\n"])
def test_an_encoding_line_is_obeyed_and_then_says_utf8(tmp_path, first):
    source = read(tmp_path, (first + "# -*- coding: latin-1 -*-\n" + CLEAN).encode("latin-1"))
    assert source.text.endswith("# -*- coding: utf-8 -*-\n" + CLEAN)


@pytest.mark.parametrize(
    "comment", ["y = \u03b3·x\u0302 + β, \u03c3² ≈ 1 → ∑", "axis→grid", "融合卷积", "encoding='cp1252' é"]
)
def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path, comment):
    text = f"import torch  # {comment}\n"
    assert read(tmp_path, text).text == text


def test_an_encoding_line_after_code_is_only_a_comment(tmp_path):
    text = "import os\n# coding: latin-1\n" + CLEAN
    assert read(tmp_path, text).text == text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"import os\n" + CLEAN.encode("latin-1"), "byte 0xe9 on line 2"),
        (b"# coding: klingon\n", "unknown encoding: klingon"),
        (CLEAN.encode("latin-1"), "byte 0xe9 on line 1 or 2 is not valid UTF-8. Save the file as UTF-8"),
        (b"# coding: hex\n", "'hex'"),
        (b"import os\nx = 1\0\ny = 2\n", "line 2 holds a NUL"),
    ],
)
def test_undecodable_files_name_the_cause(tmp_path, data, cause):
    assert cause in read(tmp_path, data).fault


def test_unreadable_files_are_faults(tmp_path):
    os.mkfifo(tmp_path / "pipe.py")
    with (tmp_path / "huge.py").open("wb") as file:
        file.truncate(limits.SOURCE_BYTES * 1000)
    assert "No such file" in read_source(tmp_path / "gone.py").fault
    assert "not a regular file" in read_source(tmp_path / "pipe.py").fault
    assert "larger than 8 MiB" in read_source(tmp_path / "huge.py").fault
    assert "larger than 8 MiB" in source_from_text("huge", "é" * (limits.SOURCE_BYTES // 2 + 1)).fault


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("```python\n", "```"),
        ("Here's the kernel:\n\n```py\n", "```\n\nIt isn't slow."),
        ("```\n", ""),
        ("~~~Python\n", "~~~\n"),
        ("The CUDA:\n```cpp\nint x;\n```\nThen:\n```python\n", "```\nUse:\n```python\nModelNew()(x)\n```\n"),
        ("", "```\nThat is all."),
    ],
)
def test_a_fenced_program_keeps_its_line_numbers(before, after):
    assert source_from_text("s", before + CLEAN + after).text == "\n" * before.count("\n") + CLEAN


def test_a_fence_in_a_list_item_is_dedented():
    indented = "".join(f"   {line}\n" for line in ["```python", *CLEAN.splitlines(), "```"])
    assert source_from_text("s", "1. Do this:\n" + indented).text == "\n\n" + CLEAN


def test_a_program_told_in_parts_is_joined():
    text = "```python\nimport os\n```\nand then\n```python\nclass ModelNew: ...\n```"
    assert source_from_text("s", text).text == "\nimport os\n\n\n\nclass ModelNew: ...\n"


def test_a_fence_inside_a_string_is_part_of_the_program():
    text = '"""Use:\n```\nModelNew()\n```\n"""\n' + CLEAN
    assert source_from_text("s", text).text == text
    assert source_from_text("s", text + "def broken(:\n").text == text + "def broken(:\n"
    assert source_from_text("s", f"```python\n{text}```").text == "\n" + text


def test_two_fenced_solutions_are_not_guessed_between():
    text = f"```python\n{CLEAN}```\nBetter:\n```python\n{CLEAN}    more = 1\n```"
    assert "lines 1 and 10 both define ModelNew" in source_from_text("s", text).fault


@pytest.mark.parametrize(
    ("companion", "counts"),
    [
        ("_tiles.py", True),
        ("kernel.cu", True),
        ("csrc/ops.cpp", True),
        ("shared.py", True),
        ("another_solution.py", False),
        ("build/main.cpp", False),
    ],
)
def test_editing_a_companion_changes_the_digest(tmp_path, companion, counts):
    (tmp_path / companion).parent.mkdir(exist_ok=True)
    (tmp_path / companion).write_text("one")
    before = read(tmp_path, 'import shared\nsources = ["csrc/ops.cpp"]\n')
    (tmp_path / companion).write_text("two")
    assert (read_source(tmp_path / "solution.py").digest != before.digest) == counts


REPLIES = ROOT / "tests" / "cases" / "replies"


@pytest.mark.parametrize("path", sorted(set(REPLIES.iterdir()) - {REPLIES / "cut_short_in_reasoning.txt"}), ids=str)
def test_a_reply_gives_its_answer_on_the_lines_where_it_stands(path):
    lines, code = path.read_text().split("\n"), source_from_text("s", path.read_text()).text
    assert code.count("class ModelNew") == 1 and code.endswith("return x / (1 + x.abs())\n")
    assert all(line in ("", lines[number]) for number, line in enumerate(code.split("\n")))
    compile(code, "reply", "exec")


DRAFT = "```python\nimport os\nclass ModelNew: draft\n```\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (f"<|channel|>analysis<|message|>{DRAFT}<|end|><|start|>assistant<|channel|>final<|message|>", "<|return|>"),
        (f"analysisWe need this.\n{DRAFT}assistantfinal```python\n", "```"),
        (f"<THOUGHT>{DRAFT}</THOUGHT>\n<KERNEL>\n```python\n", "```\n</KERNEL><|eot_id|>"),
        (f"<thinking>\n<answer>{DRAFT}</answer></thinking><answer>", "</answer>"),
        (f"<think>a</think>\nSo:\n<think>{DRAFT}</think>\n```python\n", "```<end_of_turn>"),
        ("```python\n", f"```\n<think>{DRAFT}</think>"),
        ("", "<|eot_id|>\nuser\nThanks!"),
    ],
)
def test_other_forms_of_reply(before, after):
    assert source_from_text("s", before + CLEAN + after).text == "\n" * before.count("\n") + CLEAN


def test_a_sentence_before_bare_code_is_dropped():
    code = CLEAN.partition("\n")[2]
    assert source_from_text("s", f"hm</think>Here it is:\n{code}").text == f"\n{code}"


@pytest.mark.parametrize(
    "text", [(REPLIES / "cut_short_in_reasoning.txt").read_text(), f"<|channel|>analysis<|message|>{DRAFT}"]
)
def test_a_reply_that_ends_inside_its_reasoning_has_no_answer(text):
    assert "ends inside its reasoning" in source_from_text("s", text).fault


def test_valid_python_is_never_touched():
    text = CLEAN + 'prompt = """\n<think>\n<answer>ModelNew</answer><|im_end|>\n"""  # </think>  \n\n'
    assert source_from_text("s", text).text == text
