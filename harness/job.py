"""One solution of one problem, as text: all that a judge needs, on any machine."""

import hashlib
from dataclasses import dataclass, field

from harness.settings import Settings

PYTHON, CALLABLE = "python", "callable"  # a source's forms: a file's text, or a function or module of the caller's
# And the suites': a definition, a reference beside KernelBench-Hard's shapes.py, and a JSON solution.
DEFINITION, SHAPED, JSON = "definition", "shaped", "json"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


@dataclass(frozen=True)
class Source:
    name: str
    text: str  # decoded, with \n line ends, and every line where the file has it
    path: str = ""  # empty for text that came from no file
    fault: str = ""  # why the file could not be read, and how to mend that
    companions: str = ""  # a digest of the files beside it that it may import or compile
    files: dict[str, str] = field(
        default_factory=dict, compare=False, repr=False
    )  # those files in Latin-1, once packed
    form: str = PYTHON
    payload: str = field(default="", repr=False)  # a callable itself. `text` is then that of the file that defines it.
    import_path: tuple[str, ...] = ()  # the caller's, for a callable
    data: str = ""  # of a problem: a digest of the data files that it names
    spec: str = field(default="", repr=False)  # of a suite's problem, as JSON: its workloads and all else but its code
    input_files: dict[str, str] = field(default_factory=dict, compare=False, repr=False)  # paths, by names in `spec`

    @property
    def filename(self) -> str:
        return self.path or f"{self.name.rpartition('/')[2]}.py"

    @property
    def digest(self) -> str:
        return digest(self.text + self.fault + self.companions + self.payload)


@dataclass(frozen=True)
class Job:
    problem: Source
    solution: Source
    settings: Settings | None = None  # None stands for the evaluator's

    @property
    def row(self) -> tuple[str, str]:
        return self.problem.name, self.solution.name
