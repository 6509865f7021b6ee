"""Cuts a .cu file in two: kernels for nvcc, without torch's headers, and host code for g++.

nvcc compiles every kernel into a host function of the same name that launches it. So the host half needs only the
kernels' prototypes, and each `kernel<<<config>>>(arguments)` expanded as nvcc expands it.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from harness.build.diagnostics import LOCAL_NAMESPACE
from harness.build.includes import DEVICE_PRELUDE, UMBRELLAS, including, is_device_header, is_torch_header
from harness.build.syntax import Declaration, Source, template_opening
from harness.build.tokens import SOURCE_START, Edit, Token, Unsupported, apply, closing, lex

_DEVICE_SPACES = {"__device__", "__constant__", "__shared__", "__managed__"}
_ANY_DEVICE = {*_DEVICE_SPACES, "__global__"}
_INLINE = ("inline", "__inline__", "__forceinline__")
_BUILT_INS = {"threadIdx", "blockIdx", "blockDim", "gridDim", "warpSize"}
_DEVICE_NAMESPACES = ("nvcuda", "wmma", "cooperative_groups", "cub")
_TORCH_WORD = re.compile(r"(?:torch|at|c10|py|pybind11)::(?!$|Half$|BFloat16$).*|namespace (?:torch|at|c10)")
_NVCC_ONLY_WORD = re.compile(r"__CUDACC\w*|__NVCC\w*|thrust|__COUNTER__")
_LINE_NUMBER_WORD = re.compile(r"__LINE__|assert|source_location", re.IGNORECASE)
_SHARED_WORDS = {"const", "constexpr", "typedef", "using", "struct", "class", "union", "enum", "namespace"}
_TORCH_HALVES = ("c10/util/Half.h", "c10/util/BFloat16.h", "c10/util/BFloat16-math.h")


class Split:
    """Both halves of one source. Raises `Unsupported` if they could behave differently from the whole."""

    def __init__(self, source: Source) -> None:
        self._source = source
        defining = {
            name for name in source.macros if "{" in (texts := source.texts_behind(name)) and _ANY_DEVICE & texts
        }
        for item in source.declarations:
            if used := defining & source.words(item.tokens[: item.body] if item.function else item.tokens):
                raise Unsupported(f"the macro {min(used)} defines device code, and could not be expanded")
        self._words = {item: source.words(item.tokens) for item in source.declarations}
        self._kinds = {item: self._kind(item) for item in source.declarations}
        self._kernels = self._of_kind("kernel")
        self.kernel_names = {name for kernel in self._kernels for name in kernel.names}
        self.template_names = {name for kernel in self._kernels if kernel.is_template for name in kernel.names}
        if any(_texts(k.tokens[1:3]) == ["<", ">"] or k.tokens[1].text != "<" for k in self._kernels if k.is_template):
            raise Unsupported("a kernel is explicitly specialised or instantiated")

        self.device_declarations, self.device_words = self._reach_device(set())
        self._on_host, self.host_words = self._reach_host()
        host_functions = {name for item in self._of_kind("host") if item.function for name in item.names}
        if clash := {name for name in host_functions if f"{name}(" in self.device_words}:
            raise Unsupported(f"device code may call the host function {min(clash)}")
        for item in self._of_kind("device"):
            if any((f"{name}(" if item.function else name) in self.host_words for name in item.names):
                raise Unsupported(f"host code may use the device's {min(item.names)}")
        if any(map(_TORCH_WORD.fullmatch, self.device_words)):
            raise Unsupported("device code uses torch's types")
        if any(map(_NVCC_ONLY_WORD.fullmatch, self.host_words | source.words(source.conditions))):
            raise Unsupported("host code depends on being compiled by nvcc")
        edits, prelude = self._host_edits(), _including(_half_headers(self.host_words))
        self.numbered_host = prelude + apply(source.text, edits)  # every line is at its number in the source
        # Without the removed lines, editing a kernel leaves this half as it was, and so in the cache.
        uses_line_numbers = any(map(_LINE_NUMBER_WORD.search, self.host_words))
        self.host = self.numbered_host if uses_line_numbers else prelude + apply(source.text, edits, keep_lines=False)

    def defines_for_linking(self, name: str) -> bool:
        """Whether `name` is an ordinary global host function, which another file could call."""
        items = [item for item in self._source.declarations if name in item.names]
        hidden = {*_INLINE, "static", "extern", "template", "__attribute__"}
        return bool(items) and not any(
            item.nested or self._kinds[item] != "host" or hidden & self._source.words(item.specifiers) for item in items
        )

    def device(self, instances: Sequence[str] = ()) -> str:
        """The half for nvcc. `instances` are the demangled signatures of the template kernels that the host uses."""
        instantiations = "".join(_instantiation(number, signature) for number, signature in enumerate(instances))
        kept, words = self._reach_device(self._source.words(lex(instantiations)))
        if any(map(_TORCH_WORD.fullmatch, words)):
            raise Unsupported("a kernel is instantiated with torch's types")
        uses_std = "std" in words
        edits = [*self._linkage_edits()]
        for item in self._source.declarations:
            edits += [] if item in kept else self._removal(item.tokens)
        for directive, header in self._source.includes.items():
            if is_torch_header(header) or (re.fullmatch(r"[abd-z][a-z_]+|chrono", header) and not uses_std):
                edits.append(Edit(directive.start, directive.end, ""))
        headers = [*DEVICE_PRELUDE, *_half_headers(words)]
        headers += ["algorithm", "limits", "type_traits", "utility"] if uses_std else []
        headers += _TORCH_HALVES if words & {"at::", "c10::"} else ()
        return _including(headers) + apply(self._source.text, edits) + instantiations + "\n"

    def _kind(self, item: Declaration) -> str:
        specifiers = self._source.words(_before_value(item.specifiers))
        words = self._words[item]
        if "__global__" in specifiers:
            if not item.function:
                raise Unsupported("a kernel's name cannot be read")
            return "kernel"
        if specifiers & _DEVICE_SPACES:
            return "shared" if "__host__" in specifiers else "device"
        if item.function:
            shared = "constexpr" in specifiers
        else:
            shared = bool(specifiers & _SHARED_WORDS) or "static_assert" in specifiers
        if shared and not any(map(_TORCH_WORD.fullmatch, words)):
            return "shared"
        if words & _ANY_DEVICE:
            raise Unsupported("host code contains device code")
        return "host"

    def _of_kind(self, *kinds: str) -> list[Declaration]:
        return [item for item, kind in self._kinds.items() if kind in kinds]

    def _needs_nvcc(self, item: Declaration) -> bool:
        return not self._words[item].isdisjoint({*_ANY_DEVICE, *_DEVICE_NAMESPACES})

    def _reach_device(self, words: set[str]) -> tuple[set[Declaration], set[str]]:
        shared = self._of_kind("shared")
        roots = [item for item in shared if self._needs_nvcc(item) or not item.names or item.names & _BUILT_INS]
        return _reach([*self._of_kind("kernel", "device"), *roots], shared, words, self._words)

    def _reach_host(self) -> tuple[set[Declaration], set[str]]:
        """Whatever nvcc does not see is kept here, so that every line is checked by a compiler."""
        shared = self._of_kind("shared")
        roots = [
            item
            for item in shared
            if item not in self.device_declarations
            or not (item.names or self._words[item] & {*_DEVICE_NAMESPACES, "static_assert"})
        ]
        words = dict(self._words)
        for item in [*self._kernels, *shared]:
            hidden = {token for part in self._device_parts(item) for token in part}
            words[item] = self._source.words([token for token in item.tokens if token not in hidden])
        return _reach([*self._of_kind("host"), *roots], [*shared, *self._kernels], set(), words)

    def _device_parts(self, item: Declaration) -> Iterator[Sequence[Token]]:
        """What g++ must not see of a declaration that it needs: a kernel's body, or a class's device-only methods."""
        if self._kinds[item] == "kernel" and item.body < len(item.tokens):
            yield item.tokens[item.body :]
        elif not item.function and "__device__" in self._words[item] and item.body < len(item.tokens):
            for member in self._source.read(item.tokens[item.body + 1 : closing(item.tokens, item.body)], nested=True):
                specifiers = self._source.words(member.specifiers)
                # Without its constructors, assignment or virtual methods, a class would be copied in another way.
                special = member.function in item.names or "virtual" in specifiers
                special = special or _texts(member.tokens[member.parameters :][:3]) == ["operator", "=", "("]
                if member.function and "__device__" in specifiers and "__host__" not in specifiers and not special:
                    yield member.tokens

    def _host_edits(self) -> list[Edit]:
        source = self._source
        edits = [*self._linkage_edits()]
        for item, kind in self._kinds.items():
            if item not in self._on_host:
                edits += self._removal(item.tokens)
                continue
            parts = list(self._device_parts(item))
            # A template gets a body only so that the object lists its instances. The linker takes nvcc's instead.
            body = "{ __builtin_trap(); }" if item.is_template else ";"
            edits += [edit for part in parts for edit in self._removal(part, body if kind == "kernel" else "")]
            if kind == "kernel":
                edits += [self._add_specifier(item, "__attribute__((used, noipa)) ")] if item.is_template else []
                continue
            hidden = {token for part in parts for token in part}
            visible = [token for token in item.tokens if token not in hidden]
            if _has_device_only(visible):
                raise Unsupported("host code needs a class with device-only parts")
            edits += self._launch_edits(visible)
            in_both = item.function and item in self.device_declarations and item.body < len(item.tokens)
            if in_both and not source.words(item.specifiers) & {*_INLINE, "static", "constexpr", "template"}:
                edits.append(self._add_specifier(item, "inline "))
        for directive, parts_of_line in source.directives.items():
            header = source.includes.get(directive, "")
            if header in UMBRELLAS or is_device_header(header):
                edits.append(Edit(directive.start, directive.end, ""))
            elif _texts(parts_of_line[:1]) == ["define"] and parts_of_line[1].text in self.host_words:
                edits += self._launch_edits(parts_of_line[2:])
        return edits

    def _linkage_edits(self) -> Iterator[Edit]:
        """Let the host half link to kernels that were private to the file."""
        for kernel in self._kernels:
            private = [token for token in kernel.specifiers if token.text in ("static", "inline")]
            rest = [token for token in kernel.specifiers if token not in private]
            if self._source.words(rest) & {"static", *_INLINE}:
                raise Unsupported("a kernel's linkage cannot be changed")
            yield from (Edit(token.start, token.end, "") for token in private)
        for token in self._source.unnamed_namespaces:
            yield Edit(token.start, token.end, f"inline namespace {LOCAL_NAMESPACE}")

    def _launch_edits(self, tokens: Sequence[Token]) -> Iterator[Edit]:
        texts = _texts(tokens)
        launched = set()
        for at in (index for index, text in enumerate(texts) if text == "<<<"):
            first = name = (template_opening(tokens, at - 1) if texts[at - 1] == ">" else at) - 1
            while first >= 2 and texts[first - 1] == "::" and tokens[first - 2].kind == "name":
                first -= 2
            if name < 0 or not (texts[name] in self.kernel_names or self._is_a_local_pointer(texts, first, at)):
                raise Unsupported("what is launched is neither a kernel's name nor a local variable")
            if self._inside_macro_call(tokens, at):
                raise Unsupported("a launch is an argument of a macro")
            launched.add(name)
            end = at + 1
            while texts[end : end + 4] != [">", ">", ">", "("]:
                if end >= len(texts) or texts[end] == ";":
                    raise Unsupported("a launch does not end")
                end = closing(tokens, end) + 1 if texts[end] in ("(", "[", "{") else end + 1
            if tokens[end + 2].end - tokens[end].start != len(">>>"):
                raise Unsupported("a launch does not end")
            callee = self._source.text[tokens[first].start : tokens[at - 1].end]
            if "//" in callee:
                raise Unsupported("a comment is inside a launch")
            callee = re.sub(r"\\?\n", " ", callee)
            last = tokens[closing(tokens, end + 3)]
            yield Edit(tokens[first].start, tokens[at].end, "(__cudaPushCallConfiguration(")
            yield Edit(tokens[end].start, tokens[end + 2].end, f") ? (void)0 : {callee}")
            yield Edit(last.start, last.end, "))")
        for index, text in enumerate(texts):
            if text in self.kernel_names and index not in launched and _is_called(texts, index):
                raise Unsupported(f"{text} may be called without a launch configuration")

    def _is_a_local_pointer(self, texts: Sequence[str], first: int, launch: int) -> bool:
        """Whether a launch names an earlier variable or parameter, as after `auto kernel = gemm<128>;`."""
        name = texts[first]
        if first != launch - 1 or texts[first - 1] in (".", "->", "*") or not name.isidentifier():
            return False
        if name in self._source.macros or any(name in item.names for item in self._source.declarations):
            return False
        return any(text == name and after in ("=", ",", ")") for text, after in pairwise(texts[:first]))

    def _inside_macro_call(self, tokens: Sequence[Token], at: int) -> bool:
        """There, the commas of `<<<a, b>>>` separate arguments. torch's dispatch macros are variadic, so safe."""
        depth = 0
        for index in range(at, 0, -1):
            depth += (tokens[index].text == ")") - (tokens[index].text == "(")
            if depth < 0:
                name = tokens[index - 1].text
                if name in self._source.macros:
                    return "__VA_ARGS__" not in _texts(self._source.macros[name])
                return name.isupper() and not name.startswith("AT_DISPATCH")
        return False

    def _removal(self, tokens: Sequence[Token], replacement: str = "") -> Iterator[Edit]:
        """Remove the tokens, but not the directives among them, which may matter further down."""
        start, end = tokens[0].start, tokens[-1].end
        for directive, parts in self._source.directives.items():
            if start < directive.start < end and _texts(parts[:1]) != ["pragma"]:
                yield Edit(start, directive.start, replacement)
                start, replacement = directive.end, ""
        yield Edit(start, end, replacement)

    def _add_specifier(self, item: Declaration, text: str) -> Edit:
        token = next(
            (token for token in item.specifiers if token.text in ("__global__", "__host__", "constexpr")), None
        )
        if token is None:
            raise Unsupported("a macro hides a function's specifiers")
        return Edit(token.start, token.start, text)


def _reach(
    roots: Iterable[Declaration],
    candidates: Sequence[Declaration],
    words: set[str],
    words_of: dict[Declaration, set[str]],
) -> tuple[set[Declaration], set[str]]:
    """The roots and the candidates that they name, directly or not; and every word in those."""
    kept = set(roots)
    words = words.union(*(words_of[item] for item in kept))
    while new := [item for item in candidates if item not in kept and not item.names.isdisjoint(words)]:
        kept.update(new)
        words = words.union(*(words_of[item] for item in new))
    return kept, words


def _instantiation(number: int, signature: str) -> str:
    """Take the kernel's address. An explicit instantiation would have to repeat its `__grid_constant__` marks."""
    tokens = lex(signature)
    opening = next(t.start for at, t in enumerate(tokens) if t.text == "(" and closing(tokens, at) == len(tokens) - 1)
    name, parameters = signature[len("void ") : opening], signature[opening:]
    return f"\n__attribute__((used)) static void (*harness_instance_{number}){parameters} = {name};"


def _is_called(texts: Sequence[str], index: int) -> bool:
    angles = 0
    for text in texts[index + 1 :]:
        angles += (text == "<") - (text == ">")
        if angles <= 0 and text != ">":
            return text == "("
    return False


def _has_device_only(tokens: Sequence[Token]) -> bool:
    texts = _texts(tokens)
    return any(
        text in _ANY_DEVICE and "__host__" not in texts[max(0, at - 2) : at + 3] for at, text in enumerate(texts)
    )


def _before_value(tokens: Sequence[Token]) -> Sequence[Token]:
    texts = _texts(tokens)
    return tokens[: texts.index("=")] if "=" in texts and texts[0] != "template" else tokens


def _half_headers(words: set[str]) -> list[str]:
    """Under nvcc torch's headers bring these in. They are slow, so only a source that may need them gets them."""
    headers = {
        "cuda_fp16.h": r"half|^__h[a-z0-9]+(_\w+)?$|^h2[a-z]+$|^CUDART_\w+FP16$",
        "cuda_bf16.h": r"bfloat16|BF16$",
    }
    return [header for header, pattern in headers.items() if any(re.search(pattern, word) for word in words)]


def _including(headers: Iterable[str]) -> str:
    return including(headers) + SOURCE_START


def _texts(tokens: Iterable[Token]) -> list[str]:
    return [token.text for token in tokens]
