"""The planner's result as plain data: its records, its size formulas, and an independent checker."""

from planner.plan.formula import Formula
from planner.plan.records import (
    COUNTER_BYTES,
    TENSOR_MAP_BYTES,
    Argument,
    Choice,
    Kernel,
    MemoryClass,
    MemoryUse,
    Packing,
    Parts,
    Placement,
    Plan,
    Pointer,
    Port,
    Program,
    Region,
    Symbol,
    TensorMap,
    Upload,
    Variant,
)
from planner.plan.steps import Requirement

__all__ = [
    "COUNTER_BYTES",
    "TENSOR_MAP_BYTES",
    "Argument",
    "Choice",
    "Formula",
    "Kernel",
    "MemoryClass",
    "MemoryUse",
    "Packing",
    "Parts",
    "Placement",
    "Plan",
    "Pointer",
    "Port",
    "Program",
    "Region",
    "Requirement",
    "Symbol",
    "TensorMap",
    "Upload",
    "Variant",
]
