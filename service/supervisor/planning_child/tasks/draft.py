"""A task whose graph is complete, but not yet planned."""

from dataclasses import dataclass, field

from planner import Options
from service.supervisor.planning_child.tasks.configuration import ModelConfig
from service.supervisor.planning_child.tasks.graph import TaskGraph
from service.task import PictureFormat, TextFormat


@dataclass
class Draft:
    """The text or picture module fills this in."""

    graph: TaskGraph
    config: ModelConfig
    options: Options
    """For the task's plan."""
    result: str = ""
    """The tensor that holds the vector or the logits."""
    embeds: bool = False
    pooling: str | None = None
    text: TextFormat | None = None
    tokenizer: bytes = b""
    picture: PictureFormat | None = None
    notes: list[str] = field(default_factory=list)
