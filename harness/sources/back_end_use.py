"""Which back ends a solution's text asks for."""

import re

from harness.sources.companions import imported_modules
from harness.system import back_ends

_INCLUDE = re.compile(r"""#[ \t]*include[ \t]*\\?[<"]([\w./-]+)""")


def header_libraries(text: str) -> set[str]:
    """The keys of `back_ends.HEADER_LIBRARIES` that it includes, also inside a Python string."""
    return set(filter(None, map(back_ends.library_of, _INCLUDE.findall(text))))


def packages(text: str) -> set[str]:
    """The keys of `back_ends.PACKAGES` that it imports, or whose headers it includes."""
    top_level = imported_modules(text) | {"tvm_ffi" for name in _INCLUDE.findall(text) if name.startswith("tvm/ffi/")}

    def is_imported(module: str) -> bool:
        parent, _, child = module.partition(".")
        submodule = (
            rf"\b{parent}\.{child}\b|\bfrom\s+{parent}\s+import\b\s{{0,100}}(?:\([^)]{{0,500}}|.{{0,200}})\b{child}\b"
        )
        return parent in top_level and (not child or bool(re.search(submodule, text)))

    return set(filter(is_imported, back_ends.PACKAGES))
