"""The two ways the harness itself can fail. A solution's failure is a verdict, never one of these."""


class UsageError(Exception):
    """A wrong call or an unusable input. The message names the cause and the fix."""


class HarnessError(Exception):
    """The machine let the harness down: a full disk, a lost process, a missing tool."""
