"""The frame that makes a body into a kernel that is launched by itself."""

from dataclasses import dataclass

from planner.kernels.writer.holes import BodyHoles, Holes
from planner.plan import Pointer


@dataclass(frozen=True, kw_only=True)
class Prelude(Holes):
    entry: str
    launch: BodyHoles
    pointers: tuple[Pointer, ...]
    buffers: tuple[int, ...]
    """As in `Program.buffers`."""
    scalars: tuple[str, ...]
    helpers: tuple[str, ...]
    body: str
