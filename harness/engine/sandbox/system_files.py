"""What every confined process may read: the system without its secrets, Python, the harness and the toolkit."""

import os
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from glob import escape, glob
from pathlib import Path

from harness.build import toolchain
from harness.system.paths import PACKAGE, cache_dir, is_within, temporary_dir, with_links

_DEVICES = ("null", "zero", "full", "random", "urandom", "dxg")
_SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/proc", "/nix/store", "/opt/nvidia", "/run/opengl-driver"),
    *(f"/sys/{name}" for name in ("devices", "bus", "class", "dev", "module", "fs/cgroup", "kernel/mm")),
    "/sys/firmware/devicetree",
)
# A list of what is safe, since root can read any of /etc, and even its public files hold passwords to mirrors.
_IN_ETC = (
    *("ld.so.*", "alternatives", "passwd", "group", "nsswitch.conf", "hosts", "hostname", "protocols", "services"),
    *(
        "localtime",
        "timezone",
        "locale*",
        "*-release",
        "debian_version",
        "mime.types",
        "*/mime.types",
        "httpd/*/mime.types",
    ),
    *("nvidia", "OpenCL", "python3*", "clang", "fonts", "matplotlibrc", "crypto-policies"),
    *("ssl/certs", "ssl/openssl.cnf", "pki/ca-trust", "pki/tls/certs", "pki/tls/openssl.cnf"),
)
_STREAMS = ("/dev/fd", "/dev/stdin", "/dev/stdout", "/dev/stderr")
_OF_A_COMPILER = (
    *("bin", "include", "lib", "lib64", "libexec", "*-linux-gnu"),
    *("nvvm", "targets", "compute-sanitizer", "nsight-compute*"),
)
_SETTINGS_IN_A_PREFIX = ("etc", "pip.conf", ".condarc", "conda-meta")


def devices() -> list[str]:
    return [f"/dev/{name}" for name in os.listdir("/dev") if name in _DEVICES or name.startswith("nvidia")]


@cache
def secrets() -> tuple[str, ...]:
    """What is cut out of any folder that holds it. The cache has other solutions' builds."""
    prefixes = {"/usr", "/usr/local", sys.prefix, sys.base_prefix, os.environ.get("CONDA_PREFIX") or sys.prefix}
    settings = (f"{prefix}/{name}" for prefix in prefixes for name in _SETTINGS_IN_A_PREFIX)
    return tuple(os.path.realpath(path) for path in (str(cache_dir()), *filter(os.path.exists, settings)))


@cache
def paths() -> tuple[str, ...]:
    """The caller's own folders are cut out too, as where a project lies in /usr/src."""
    roots = [*_SYSTEM, *(path for name in _IN_ETC for path in glob(f"/etc/{name}")), *_python(), *_tools()]
    chains = [with_links(root) for root in roots if os.path.isabs(root) and os.path.exists(root)]
    own = [os.path.realpath(folder) for folder in (".", temporary_dir())]
    real = {chain[-1] for chain in chains} - {"/", os.path.realpath(Path.home()), *own}
    found = {*without(real, [*own, *secrets()]), *(link for chain in chains for link in chain[:-1]), *_STREAMS}
    found |= {*with_links(str(PACKAGE)), *with_links(str(toolchain.torch_root().parent))}
    return tuple(path for path in sorted(found) if not is_within(path, found - {path}))


def without(roots: Iterable[str], hidden: Iterable[str]) -> Iterator[str]:
    """`roots`, with each that has a hidden path inside it replaced by its other contents."""
    hidden = list(hidden)
    for root in roots:
        if not (inside := [path for path in hidden if path != root and is_within(path, [root])]):
            yield root
        elif os.access(root, os.R_OK):
            entries = (os.path.join(root, name) for name in os.listdir(root))
            yield from without((entry for entry in entries if entry not in inside), inside)


def _python() -> list[str]:
    roots = [*sysconfig.get_paths().values(), *site.getsitepackages(), site.getusersitepackages()]
    roots += [sys.executable, sys.prefix, sys.base_prefix, sys.pycache_prefix or ""]
    if sys.pycache_prefix:
        with suppress(OSError):
            os.makedirs(sys.pycache_prefix, exist_ok=True)
    return roots + [folder for folder in sys.path if folder and glob(f"{escape(folder)}/*.dist-info")]


def _tools() -> list[str]:
    """A compiler's prefix may be ~/.local, so only its usual folders count."""
    roots = []
    for program in filter(None, map(shutil.which, (toolchain.cxx()[0], "nvcc", "compute-sanitizer", "ncu"))):
        prefix = escape(str(Path(program).resolve().parent.parent))
        roots += [program, *(path for name in _OF_A_COMPILER for path in glob(f"{prefix}/{name}"))]
    if home := toolchain.cuda_home():
        roots += [str(home), str(home / "bin"), str((home / "bin").resolve().parent)]
    for listing in glob("/etc/ld.so.conf.d/*.conf"):
        with suppress(OSError):
            roots += os.fsdecode(Path(listing).read_bytes()).split("\n")
    return roots
