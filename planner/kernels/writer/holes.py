"""The values that a template takes, which are the fields of one record."""

from dataclasses import dataclass
from typing import ClassVar

from planner.kernels.writer.rendering import TEMPLATES
from planner.plan import TensorMap


@dataclass(frozen=True, kw_only=True)
class Holes:
    """Each subclass fills the template that lies beside its module: `scan.jinja` for one in `scan.py`."""

    @classmethod
    def template(cls) -> str:
        return cls.__module__.removeprefix("planner.kernels.").replace(".", "/") + ".jinja"

    def render(self, **context: object) -> str:
        return TEMPLATES.get_template(self.template()).render(vars(self), **context)


@dataclass(frozen=True, kw_only=True)
class BodyHoles(Holes):
    """The holes of a kernel's body, and what its launch needs. Its template also sees `source` and `target`."""

    name: ClassVar[str]
    """The program's entry point is this after `fuseline_`."""

    threads: int = 1
    shared_bytes: int = 0
    cluster: int = 1
    """Work-groups that can write each other's shared memory."""
    resident: int = 1
    """Work-groups that should fit on one multiprocessor."""
    hopper: bool = False
    """Whether the body has instructions that only `sm_90a` knows."""
    registers: int = 96
    """About how many a thread needs."""
    maps: tuple[TensorMap, ...] = ()
