"""Takes the program out of a language model's reply: past its reasoning, its tags and its end token."""

import re
import textwrap

from harness.sources.fences import unfenced
from harness.sources.paired import parses

_THOUGHT = r"think|thinking|thought|reasoning"
_OPENS = re.compile(rf"(?:^|(?<=>))[ \t]*(?:<(?:{_THOUGHT})>|<\|channel\|>analysis)|\Aanalysis(?=[A-Z])", re.I | re.M)
_CLOSES = re.compile(rf"(?:</(?:{_THOUGHT})>|<\|channel\|>final(?:<\|message\|>)?|assistantfinal)[ \t]*", re.IGNORECASE)
_ANSWER = re.compile(r"<(answer|kernel)>[ \t]*(.*?)(?:</\1>|\Z)", re.IGNORECASE | re.DOTALL)
_END_TOKEN = re.compile(
    r"<\|(?:im_end|eot_id|eom_id|return|end|endoftext|end_of_text)\|>|<end_of_turn>|</s>|<eos>|<.end.of.sentence.>"
)
# How each of the tags and tokens above starts. Its first character is fixed, which makes the search for it quick.
_ANY_TAG = re.compile(rf"<(?i:\||/?(?:{_THOUGHT}|answer|kernel|s|eos)>|.?end.of.)")
_FIRST_CODE = re.compile(r"^(?:import \w|from [\w.]+ import |class \w)", re.MULTILINE)


def program_in(text: str) -> str:
    """`text` with all but the program blanked, so that lines keep their numbers. Valid Python is returned as it is.

    Raises ValueError for a reply that ends inside its reasoning, or that holds two programs.
    """
    if not _may_be_a_reply(text) or parses(text):
        return text
    answer = _within_answer_tags(_without_reasoning(text))
    if "ModelNew" in answer and (end := _END_TOKEN.search(answer, answer.index("ModelNew"))):
        answer = answer[: end.start()]
    code = unfenced(answer)
    if answer != text and not parses(code) and (start := _FIRST_CODE.search(code)):  # a sentence before bare code
        code = trimmed if parses(trimmed := _blanked(code[: start.start()]) + code[start.start() :]) else code
    return code if code == text else code.rstrip() + "\n"


def _may_be_a_reply(text: str) -> bool:
    """A text with no fence, tag or token has nothing to take out, and to parse it would be most of reading it."""
    lowered = text.encode(errors="replace").lower()  # as bytes, since one wide character makes a text slow to lower
    has_fence = any(mark in text and mark * 3 in text for mark in "`~")
    return has_fence or lowered.startswith(b"analysis") or b"assistantfinal" in lowered or bool(_ANY_TAG.search(text))


def _without_reasoning(text: str) -> str:
    """A closing tag with no opening one ends reasoning that began in the prompt."""
    blank_lines, kept, at = 0, list[str](), 0
    for closing in _CLOSES.finditer(text):
        if opening := _OPENS.search(text, at, closing.start()):
            kept += text[at : opening.start()], _blanked(text[opening.start() : closing.end()])
        else:
            blank_lines += sum(part.count("\n") for part in kept) + text.count("\n", at, closing.end())
            kept.clear()
        at = closing.end()
    if _OPENS.search(text, at):
        raise ValueError("the reply ends inside its reasoning, before any answer. Let the model write more tokens")
    return "\n" * blank_lines + "".join(kept) + text[at:]


def _within_answer_tags(text: str) -> str:
    tagged = [found for found in _ANSWER.finditer(text) if re.search(r"\bModel(New)?\b", found[2])]
    if not tagged:
        return text
    return _blanked(text[: tagged[-1].start(2)]) + textwrap.dedent(tagged[-1][2])


def _blanked(text: str) -> str:
    return "\n" * text.count("\n")
