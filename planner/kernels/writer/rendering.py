"""The templates, and the layout of the text that they give."""

import re
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from jinja2.runtime import Macro

from planner.ir.dtypes import DType
from planner.kernels.writer.dialect import VECTOR_ELEMENTS

# Jinja's usual braces collide with C and PTX. A line that starts with % is a statement, and ${...} is a value.
TEMPLATES = Environment(
    loader=PackageLoader("planner.kernels", "."),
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
_STRING = re.compile(r'"[^"]*"|//.*')


@cache
def helper_macros() -> dict[str, Macro]:
    """The functions that a kernel includes on demand. Each macro takes the source and the name to define."""
    files = TEMPLATES.list_templates(filter_func=lambda name: name.startswith("writer/helpers/"))
    exports = (vars(TEMPLATES.get_template(file).module) for file in files)
    return {name: value for exported in exports for name, value in exported.items() if isinstance(value, Macro)}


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
