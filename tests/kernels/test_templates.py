"""Each template and its record name the same holes."""

from dataclasses import fields

import pytest
from jinja2 import nodes
from jinja2.runtime import Macro

from planner.kernels import chain, tensor_maps, variants  # noqa: F401  Importing them defines every record.
from planner.kernels.writer.holes import BodyHoles, Holes
from planner.kernels.writer.rendering import TEMPLATES, helper_macro

RECORDS = [record for base in (Holes, BodyHoles) for record in base.__subclasses__() if record is not BodyHoles]


def names_in(template, macros=None):
    """Those that it reads and those that it binds, with what it takes in from other templates."""
    tree = TEMPLATES.parse(TEMPLATES.loader.get_source(TEMPLATES, template)[0])
    if macros:
        tree = nodes.Template([macro for macro in tree.find_all(nodes.Macro) if macro.name in macros])
    read = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
    bound = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}
    bound |= {macro.name for macro in tree.find_all(nodes.Macro)} | {use.target for use in tree.find_all(nodes.Import)}
    bound |= {name for use in tree.find_all(nodes.FromImport) for name in use.names}
    for use in tree.find_all((nodes.Include, nodes.Import, nodes.FromImport)):
        read_there, bound_there = names_in(use.template.value, getattr(use, "names", None))
        if use.with_context:
            read |= read_there - bound_there
    return read, bound


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.template())
def test_a_record_has_the_holes_of_its_template_and_no_others(record):
    read, bound = names_in(record.template())
    holes, launch = {field.name for field in fields(record)}, {field.name for field in fields(BodyHoles)}
    assert holes - launch <= read
    given = {"source", "target", "loop", "caller", *TEMPLATES.globals}
    assert read - bound - given <= holes


@pytest.mark.parametrize("file", TEMPLATES.list_templates(filter_func=lambda name: name.startswith("writer/helpers/")))
def test_each_helper_is_found_in_its_own_file(file):
    macros = {name: one for name, one in vars(TEMPLATES.get_template(file).module).items() if isinstance(one, Macro)}
    assert macros and {name: helper_macro(name) for name in macros} == macros
