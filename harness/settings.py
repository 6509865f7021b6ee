"""Everything a user can choose about an evaluation."""

import math
from dataclasses import dataclass, replace
from pathlib import PurePath

from harness import limits
from harness.errors import SettingError

DEVICES = ("auto", "cpu", "cuda")
MODES = ("train", "eval", "both")
SANDBOXES = ("off", "auto", "strict")
RANKS = ("gpu", "wall")
PRECISIONS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    device: str = "auto"
    mode: str = "both"
    precision: str | None = None  # None leaves the problem's dtypes alone
    allow_tf32: bool = False
    compile_baseline: bool = False
    backward: bool = False
    sanitize: bool = False
    kernelbench_rule: bool = False
    stock_build: bool = False
    seed: int | None = None  # None draws a fresh one for each run
    sizes: tuple[int, ...] = ()  # time at these jittered sizes instead of the panel
    workloads: tuple[str, ...] = ()  # only these of the problem's; by default all
    only_sizes: bool = False  # every trial is at `sizes`, and none at other sizes
    timeout_s: float = 180.0
    build_timeout_s: float = 900.0
    time_budget_s: float = 0.25  # of sampling, for each mode and shape
    memory_gib: float | None = None  # host memory of one solution; None is half the machine's, or the container's
    sandbox: str = "auto"
    allow_read: tuple[str, ...] = ()  # files and folders that the sandbox also shows
    allow_env: tuple[str, ...] = ()  # variables that it also passes on
    require_kernel: bool = False
    check_only: bool = False
    rank: str = "wall"  # which speedup ranks and scores
    triton_interpret: bool = False  # also set by the variable TRITON_INTERPRET

    def __post_init__(self) -> None:
        choices = {
            "device": DEVICES,
            "mode": MODES,
            "precision": (None, *PRECISIONS),
            "sandbox": SANDBOXES,
            "rank": RANKS,
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                listed = ", ".join(filter(None, allowed))
                raise SettingError(name, f"{getattr(self, name)!r}. Choose one of: {listed}.", "Unknown ")
        for name in ("timeout_s", "build_timeout_s", "time_budget_s", "memory_gib"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise SettingError(name, f"is {value}. Give a positive number.")
        if self.sanitize and self.sandbox == "strict":
            raise SettingError("sanitize", "cannot run in the strict sandbox. Use the sandbox auto, or leave it out.")
        for name in ("allow_read", "allow_env"):
            given = getattr(self, name)
            grants = tuple(map(str, [given] if isinstance(given, str | PurePath) else given))
            if any(not grant or "\0" in grant or (name == "allow_env" and "=" in grant) for grant in grants):
                what = "a variable's name alone" if name == "allow_env" else "a file or a folder"
                raise SettingError(name, f"holds an empty or a malformed value. Give {what}.")
            object.__setattr__(self, name, grants)
        if any(size < 1 for size in self.sizes):
            raise SettingError("sizes", f"is {self.sizes}. Give positive integers.")
        if not (isinstance(self.workloads, tuple | list) and all(isinstance(n, str) and n for n in self.workloads)):
            raise SettingError("workloads", f"is {self.workloads!r}. Give names, such as ('decode',).")
        object.__setattr__(self, "workloads", tuple(sorted(set(self.workloads))))  # one choice is one key

    @property
    def modes(self) -> tuple[str, ...]:
        return ("train", "eval") if self.mode == "both" else (self.mode,)

    @property
    def build_watchdog_s(self) -> float:
        """A build keeps to its own limit. This is for one that does not, and allows for the one-time set-up."""
        return self.build_timeout_s + 600

    @property
    def reference_limit_s(self) -> float:
        """The longest that one call of the reference may take, its float64 twin's included."""
        return max(2 * self.timeout_s, limits.LEAST_REFERENCE_S)

    def on(self, device: str) -> "Settings":
        return replace(self, device=device)

    def comparison_key(self) -> "Settings":
        """The part that must agree before two results are ranked together."""
        return Settings(
            mode=self.mode,
            precision=self.precision,
            allow_tf32=self.allow_tf32,
            sizes=self.sizes,
            only_sizes=self.only_sizes,
            workloads=self.workloads,
            rank=self.rank,
            check_only=self.check_only,
            triton_interpret=self.triton_interpret,
            require_kernel=self.require_kernel,
            backward=self.backward,
            sanitize=self.sanitize,
        )

    def for_reference(self) -> "Settings":
        """The part that the reference's answers depend on."""
        shared = Settings(
            device=self.device, mode=self.mode, precision=self.precision, allow_tf32=self.allow_tf32, sandbox="off"
        )
        if self.sandbox == "strict":  # only that level confines the problem
            shared = replace(shared, sandbox="strict", allow_read=self.allow_read, allow_env=self.allow_env)
        return replace(shared, sizes=self.sizes, only_sizes=True) if self.only_sizes else shared

    def for_verdict(self) -> "Settings":
        """The part that can change a verdict, the seed apart."""
        extras = ("seed", "time_budget_s", "compile_baseline", "kernelbench_rule", "device")
        return replace(self, **{name: getattr(Settings, name) for name in extras})

    def without_limits(self) -> "Settings":
        """The part that can change the verdict of a solution that reached no limit."""
        default = Settings()
        return replace(self, timeout_s=default.timeout_s, build_timeout_s=default.build_timeout_s, memory_gib=None)
