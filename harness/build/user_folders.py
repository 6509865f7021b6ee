"""The `-I` and `-L` folders that a solution adds. Most change nothing, and without them a build can be shared."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.build import toolchain

_INCLUDE_FLAG = re.compile(r"(-I|-isystem|--include-path)=?(.*)", re.DOTALL)
# torch's headers include these, and a toolkit may lack them.
_CUDA_LIBRARY_HEADER = re.compile(r"(?:cublas|cudnn|cudss|cufft|curand|cusolver|cusparse|nccl|nvrtc)\w*\.h")


def normalised(flags: Sequence[str]) -> tuple[str, ...]:
    """The flags with each folder as `-IFOLDER` or `-isystem FOLDER`, and without those that change nothing."""
    result: list[str] = []
    for option, value in _parsed(flags):
        if not option:
            result.append(value)
        elif folder := _usual_name(value):
            result += [option, folder] if option == "-isystem" else [f"-I{folder}"]
    return tuple(result)


def include_folders(flags: Sequence[str], option: str) -> list[Path]:
    """Those of `-I`, or of `-isystem`, in their order."""
    return [Path(value) for found, value in _parsed(flags) if found == option]


def is_users(folder: Path) -> bool:
    """False for a folder of torch, Python or the toolkit, and for those that torch adds from the environment."""
    return (
        not any(map(folder.is_relative_to, toolchain.stock_folders().values())) and str(folder) not in added_by_torch()
    )


def added_by_torch() -> set[str]:
    """The folders that the environment makes torch put into every CUDA build."""
    cudnn = os.environ.get("CUDNN_HOME") or os.environ.get("CUDNN_PATH")
    folders = {os.path.join(cudnn, name) for name in ("include", "lib64")} if cudnn else set()
    return folders | set(filter(None, [os.environ.get("CUDA_INC_PATH")]))


def without_include_folders(flags: Sequence[str]) -> tuple[str, ...]:
    """Normalised flags without the user's folders, for a source that reaches no header in them."""
    kept = ((option, value) for option, value in _parsed(flags) if not (option and is_users(Path(value))))
    return normalised([word for pair in kept for word in pair if word])


def headers_that_others_may_include(flags: Sequence[str]) -> list[Path]:
    """The headers in the user's folders that torch's, the toolkit's or the compiler's own headers could reach."""
    folders = [*include_folders(flags, "-I"), *include_folders(flags, "-isystem")]
    if not (users := list(filter(is_users, folders))):
        return []
    stock = [folder for folder in folders if folder not in users]
    stock += [*(folder / "cccl" for folder in stock), *toolchain.system_include_folders()]
    found = []
    for folder in users:
        for name in sorted(path.name for path in folder.glob("*")):  # nothing, if the sandbox hides the folder
            rivals = [root for root in stock if os.path.exists(root / name)]
            if not rivals and _CUDA_LIBRARY_HEADER.fullmatch(name):
                found.append(folder / name)
            for file in [folder / name, *sorted((folder / name).rglob("*"))] if rivals else ():
                usual = next(filter(os.path.isfile, (root / file.relative_to(folder) for root in rivals)), None)
                found += [file] if usual and file.is_file() and not file.samefile(usual) else []
    return found


def link_flags(flags: Sequence[str]) -> tuple[str, ...]:
    """The flags without the user's `-L` folders that give the linker no library that it would not find anyway."""
    flags = [f"-L{_usual_name(flag[2:]) or flag[2:]}" if flag.startswith("-L/") else flag for flag in flags]
    folders = [Path(flag[2:]) for flag in flags if flag.startswith("-L/")]
    names = [flag[2:] for flag in flags if flag.startswith("-l")]
    files = [file for name in names for file in ([name[1:]] if name[:1] == ":" else [f"lib{name}.so", f"lib{name}.a"])]

    def is_needed(folder: Path) -> bool:
        held = [file for file in files if os.path.exists(folder / file)]
        is_also_elsewhere = any(os.path.exists(other / file) for other in folders if other != folder for file in held)
        return bool(held) and (is_also_elsewhere or folder.resolve() not in toolchain.system_library_folders())

    if not all(names) or any(flag.startswith(("-Wl,", "-Xlinker")) and "-l" in flag for flag in flags):
        return tuple(flags)  # a library is named in some other way
    unused = {f"-L{folder}" for folder in folders if is_users(folder) and not is_needed(folder)}
    return tuple(flag for flag in flags if not flag.startswith("-L/") or f"-L{Path(flag[2:])}" not in unused)


def _parsed(flags: Sequence[str]) -> Iterator[tuple[str, str]]:
    """`("-I", folder)` or `("-isystem", folder)` for a folder to search, and `("", flag)` for any other flag."""
    remaining = iter(flags)
    for flag in remaining:
        found = _INCLUDE_FLAG.fullmatch(flag)
        if flag in ("-Xcompiler", "--compiler-options"):
            yield from (("", word) for word in (flag, next(remaining, "")))
        elif found and "," not in flag:  # nvcc reads a comma as a list of folders
            yield "-isystem" if found[1] == "-isystem" else "-I", found[2] or next(remaining, "")
        else:
            yield "", flag


def _usual_name(folder: str) -> str | None:
    """The folder, by torch's name for it if it is one of the toolkit's. None if naming it changes nothing.

    That holds for one that is missing, one that the compiler searches anyway, and a relative one, since the compiler
    runs in an empty folder.
    """
    if not (os.path.isabs(folder) and os.path.isdir(folder)):
        return None
    if not is_users(Path(folder)):
        return folder
    real = Path(folder).resolve()
    if real in map(Path.resolve, toolchain.system_include_folders()):
        return None
    if home := toolchain.cuda_home():
        for name in ("include", "lib64"):
            if real.is_relative_to(root := ((home / "bin").resolve().parent / name).resolve()):
                return str(home / name / real.relative_to(root))
    return folder
