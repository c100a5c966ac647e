"""Kernel generation: a group is lowered to a spec, and a skeleton writes the spec's variants.

A skeleton is a hand-written template and, beside it, the module that fills its holes and declares its tuning space.
There is a folder of them for each kind of kernel.
"""
