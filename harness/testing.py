"""For a project's own pytest suite."""

from harness.functions.asserting import assert_correct

__all__ = ["assert_correct"]
