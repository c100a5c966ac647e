"""The templates, and the layout of the text that they give."""

import re
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from jinja2.runtime import Macro

from planner.ir.dtypes import DType
from planner.kernels.writer.dialect import VECTOR_ELEMENTS

_LOADER = PackageLoader("planner.kernels", ".")
# Jinja's usual braces collide with C and PTX. A line that starts with % is a statement, and ${...} is a value.
TEMPLATES = Environment(
    loader=_LOADER,
    undefined=StrictUndefined,
    line_statement_prefix="%",
    block_start_string="<%",
    block_end_string="%>",
    variable_start_string="${",
    variable_end_string="}",
    comment_start_string="<#",
    comment_end_string="#>",
    auto_reload=False,
)
TEMPLATES.globals.update(DType=DType, VECTOR_ELEMENTS=VECTOR_ELEMENTS)
_MACRO = re.compile(r"^% macro (\w+)", re.MULTILINE)
_STRING = re.compile(r'"[^"]*"|//.*')


def helper_macro(name: str) -> Macro:
    """A function that a kernel includes on demand. The macro takes the source and the name to define."""
    macro: Macro = getattr(TEMPLATES.get_template(_helper_files()[name]).module, name)
    return macro


@cache
def _helper_files() -> dict[str, str]:
    """The template of each macro. Compiling all of them to find out would take longer than planning a small model."""
    files = TEMPLATES.list_templates(filter_func=lambda name: name.startswith("writer/helpers/"))
    return {name: file for file in files for name in _MACRO.findall(_LOADER.get_source(TEMPLATES, file)[0])}


def indented(text: str) -> str:
    """Indent by braces, so that templates and generated blocks need not agree on depth."""
    lines: list[str] = []
    depth, continued = 0, False
    for line in map(str.strip, text.splitlines()):
        code = _STRING.sub("", line) if '"' in line or "//" in line else line
        if line or (lines and lines[-1]):
            level = 0 if line.startswith("#") and "unroll" not in line else depth - line.startswith("}") + continued
            lines.append("    " * level + line if line else "")
        depth += code.count("{") - code.count("}")
        continued = bool(line) and not line.startswith(("#", "//")) and not code.rstrip().endswith((";", "{", "}"))
    return "\n".join(lines) + "\n"
