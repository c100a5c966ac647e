"""Cuts PoCL's header down to the built-in functions that a program names.

PoCL parses some 13,000 declarations ahead of every program, which takes longer than compiling most kernels. Defining
the header's include guard skips them. The program then starts with its own copy of the few that it needs.
"""

import functools
import re
from pathlib import Path

_GUARD = "_OPENCL_H_"
SKIP_HEADER = f"-D{_GUARD}"
"""The build option that goes with `with_declarations`."""

_COMMENT_OR_INCLUDE = re.compile(r"/\*.*?\*/|//[^\n]*|#include[^\n]*", re.DOTALL)
_DECLARATION = re.compile(r"^(\w[\w *]*\b__ovld\b[\w *]* (\w+) ?\([^;#()]*\);\n)", re.MULTILINE)


def with_declarations(source: str) -> str | None:
    """The source behind every overload of each function that it names. None if the header cannot be found."""
    if not (pieces := _header_pieces()):
        return None
    named = {"", *re.findall(r"\w+", source)}
    header = "".join(text for name, text in pieces if name in named)
    return f"#undef {_GUARD}\n{header}\n#line 1\n{source}"


@functools.cache
def _header_pieces() -> list[tuple[str, str]]:
    """The header in order: each declaration under its function's name, and all that lies between under no name."""
    header = _read_header()
    if f"#ifndef {_GUARD}\n" not in header:
        return []
    parts = _DECLARATION.split(_COMMENT_OR_INCLUDE.sub("", header))
    pieces = [("", parts[0])]
    for declaration, name, between in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        pieces += [(name, declaration), ("", between)] if between.strip() else [(name, declaration)]
    return pieces


def _read_header() -> str:
    """From the installation that this process has loaded. Empty if there is none, or more than one."""
    try:
        (library,) = set(re.findall(r"/.*/libpocl\.so.*", Path("/proc/self/maps").read_text()))
        headers = (folder / "share/pocl/include/opencl-c.h" for folder in Path(library).parents[:3])
        return next((header.read_text() for header in headers if header.exists()), "")
    except (OSError, ValueError):
        return ""
