"""Model options, and their one text form, shared by query parameters, flags and the store."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args

from planner.errors import InvalidOptions

Precision = Literal["auto", "fp32", "tf32", "fp16", "fp8"]
Task = Literal["auto", "embed", "rerank", "classify", "generate"]
Pooling = Literal["auto", "mean", "cls", "last", "max"]
_CHOICES = {"precision": get_args(Precision), "task": get_args(Task), "pooling": get_args(Pooling)}
_LISTS = ("pad", "override", "state")
LEAST_IDLE_SECONDS, MOST_IDLE_SECONDS = 0.001, 7 * 24 * 3600
_RANGES: dict[str, tuple[Callable[[str], float], float, float]] = {
    "sequences": (int, 0, 65536),
    "sequence_idle": (float, LEAST_IDLE_SECONDS, MOST_IDLE_SECONDS),
}
LARGEST_DIMENSION = 2**31 - 1


@dataclass(frozen=True)
class Options:
    """A dimension is named by its symbol in the file, or as `INPUT.AXIS`."""

    max: dict[str, int] = field(default_factory=dict)
    hot: tuple[dict[str, int], ...] = ()
    precision: Precision = "auto"
    fix: dict[str, tuple[int | float, ...]] = field(default_factory=dict)
    """Values for inputs that become constants, in row-major order. One value fills the whole input."""
    pad: tuple[str, ...] = ()
    override: tuple[str, ...] = ()
    """Weights that the file also lists as inputs, and that a request may send in their place."""
    task: Task = "auto"
    pooling: Pooling = "auto"
    """`task` and `pooling` choose what the service adds to the file's graph. The planner does not read them."""
    state: tuple[str, ...] = ()
    """What a sequence keeps: `INPUT:OUTPUT` where an output is the next step's input, or `INPUT` to keep it as sent."""
    sequences: int | None = None
    """How many can be live on a device."""
    sequence_idle: float | None = None
    """The seconds without a step after which one ends."""

    @property
    def asks_for_sequences(self) -> bool:
        """A decoder also runs them unasked."""
        return bool(self.state or self.sequences)

    @classmethod
    def parse(cls, pairs: Iterable[tuple[str, str]]) -> "Options":
        """Read (option, text) pairs, such as `("max", "batch:8,length:128")`. Every option can repeat."""
        bounds: dict[str, int] = {}
        hot: list[dict[str, int]] = []
        fix: dict[str, tuple[int | float, ...]] = {}
        lists: dict[str, list[str]] = {option: [] for option in _LISTS}
        chosen: dict[str, Any] = {}
        for option, text in pairs:
            if option == "max":
                bounds |= _sizes(option, text)
            elif option == "hot":
                hot.append(_sizes(option, text))
            elif option == "fix":
                fix |= _constants(text)
            elif option in lists:
                lists[option] += [name.strip() for name in text.split(",") if name.strip()]
            elif option in _RANGES:
                chosen[option] = _in_range(option, text)
            elif option in _CHOICES:
                chosen[option] = text.strip().lower()
                if chosen[option] not in _CHOICES[option]:
                    raise InvalidOptions(f"{option} is {text!r}; use one of {', '.join(_CHOICES[option])}")
            else:
                *most, last = (known.name for known in fields(cls))
                raise InvalidOptions(f"{option!r} is not an option; the options are {', '.join(most)} and {last}")
        chosen |= {option: tuple(dict.fromkeys(names)) for option, names in lists.items()}
        return cls(bounds, tuple(hot), fix=fix, **chosen)

    def changed(self, pairs: Sequence[tuple[str, str]], synonyms: Mapping[str, str]) -> "Options":
        """With these pairs applied. `max` and `fix` change only the names given, and an empty text clears an option.

        `synonyms` has the symbol of each other name for a dimension. A new bound replaces those under all its names.
        """
        given = {name for option, text in pairs if option == "max" and text.strip() for name in _sizes(option, text)}
        symbols = {synonyms.get(name, name) for name in given}
        bounds = {name: n for name, n in self.max.items() if name in given or synonyms.get(name, name) not in symbols}
        cleared = {option for option, text in pairs if not text.strip() or option not in ("max", "fix")}
        known = {option.name for option in fields(self)}
        kept = [pair for pair in replace(self, max=bounds).pairs() if pair[0] not in cleared]
        return self.parse([*kept, *((option, text) for option, text in pairs if text.strip() or option not in known)])

    def pairs(self) -> list[tuple[str, str]]:
        """The inverse of `parse`. Defaults are left out."""
        pairs = [("max", f"{name}:{size}") for name, size in self.max.items()]
        pairs += [("hot", ",".join(f"{name}:{size}" for name, size in dims.items())) for dims in self.hot]
        pairs += [(option, getattr(self, option)) for option in _CHOICES if getattr(self, option) != "auto"]
        pairs += [("fix", f"{name}:{','.join(map(repr, values))}") for name, values in self.fix.items()]
        pairs += [(option, name) for option in _LISTS for name in getattr(self, option)]
        return pairs + [(option, str(value)) for option in _RANGES if (value := getattr(self, option)) is not None]


def written(option: str, values: Mapping[str, object], places: Mapping[str, str]) -> str:
    """An option for a message to advise. `places` has the dimension of each `INPUT.AXIS`.

    A name such as `Min(512, length)` would not survive a shell, a URL or `parse`, so its place stands for it.
    """
    safe = {name: place for place, name in reversed(list(places.items())) if not re.fullmatch(r"[\w./-]+", name)}
    return f"{option}={','.join(f'{safe.get(name, name)}:{value}' for name, value in values.items())}"


def _sizes(option: str, text: str) -> dict[str, int]:
    sizes = {}
    for item in text.split(","):
        name, _, size = (part.strip() for part in item.rpartition(":"))
        if not (name and size.isascii() and size.isdigit() and len(size) <= 10):
            raise InvalidOptions(f"{option} holds {item!r}; write DIMENSION:SIZE, as in {option}=batch_size:8")
        least = 1 if option == "max" else 0
        if not least <= int(size) <= LARGEST_DIMENSION:
            raise InvalidOptions(f"{option} gives {name} the size {size}; use {least} to {LARGEST_DIMENSION}")
        sizes[name] = int(size)
    return sizes


def _in_range(option: str, text: str) -> float:
    kind, least, most = _RANGES[option]
    with suppress(ValueError):
        if least <= (number := kind(text)) <= most:
            return number
    wanted = "a whole number" if kind is int else "a number of seconds"
    raise InvalidOptions(f"{option} is {text!r}; use {wanted} from {least} to {most}")


def _constants(text: str) -> dict[str, tuple[int | float, ...]]:
    """Read `sr:16000,shape:2,3,4`: an item without a name continues the input before it. Brackets are ignored."""
    constants: dict[str, tuple[int | float, ...]] = {}
    current = ""
    for item in text.split(","):
        name, _, value = item.rpartition(":")
        if name.strip():
            current = name.strip()
            constants[current] = ()
        if not current:
            raise InvalidOptions(f"fix holds {item!r}; write INPUT:VALUE, as in fix=sr:16000 or fix=shape:2,3")
        if value := value.strip(" []").lower():
            constants[current] += (_number(current, value),)
    return constants


def _number(name: str, text: str) -> int | float:
    if text in ("true", "false"):
        return int(text == "true")
    try:
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    except ValueError:
        raise InvalidOptions(f"fix gives {name} the value {text!r}, which is not a number") from None
