"""Reading a reply takes time in proportion to its length, whatever it holds."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.sources import fences, paired, replies
from harness.sources.replies import program_in

CODE = "import torch\nclass ModelNew(torch.nn.Module):\n    pass\n"
MARKS = ["```", "````", "~~~", "`", "~", " ", "\t", "\n", "<think>", "</think>", "<answer>", "</answer>", "</s>", "'''"]
noise = st.lists(st.sampled_from([*MARKS, "python", "words", ">"]), max_size=12).map("".join)


@given(noise, st.sampled_from(["```", "~~~~"]), st.sampled_from(["", "  "]), noise)
def test_the_answer_is_found_on_its_own_lines_after_any_reasoning(reasoning, fence, indent, after):
    before = f"<think>{reasoning}</think>\nHere:\n{indent}{fence}python\n"
    reply = before + "".join(indent + line for line in CODE.splitlines(True)) + f"{indent}{fence}\n<|im_end|>"
    assert program_in(reply + after.replace("think", "")) == "\n" * before.count("\n") + CODE


@given(noise, noise, noise)
def test_no_reply_has_more_than_a_few_times_its_length_parsed(start, repeated, end):
    parsed = []
    with pytest.MonkeyPatch.context() as patch:
        for module in (fences, replies):
            patch.setattr(module, "parses", lambda text: parsed.append(len(text)) or paired.parses(text))
        try:
            program_in(reply := start + CODE + repeated * 500 + end)
        except ValueError as error:
            assert "reasoning" in str(error)
    assert sum(parsed) <= 16 * len(reply)


@pytest.mark.parametrize(
    ("start", "repeated", "end"),
    [("", "~", "`"), ("```", " ", "```"), ("", "</think>", ""), ("", "<think>a</think>", ""), ("", "</s>", "")],
)
def test_a_megabyte_of_one_mark_is_read(start, repeated, end):
    """Any of these would take hours if a step were quadratic."""
    assert (
        program_in(f"{start}{repeated * (2**20 // len(repeated))}{end}\n```python\n{CODE}```\n").strip() == CODE.strip()
    )


def test_a_fence_inside_a_string_does_not_end_the_program():
    code = f'{CODE}USAGE = """\n```python\nModelNew()\n```\n"""\n'
    assert program_in(f"```python\n{code}```\nDone.") == f"\n{code}"
