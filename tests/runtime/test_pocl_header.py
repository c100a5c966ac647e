"""PoCL compiles each program behind only the declarations that it needs."""

import dataclasses

import pyopencl as cl
import pytest

from gpu_runtime import BuildFailed
from gpu_runtime.drivers import discovery, opencl_target
from gpu_runtime.drivers.opencl_compiler import OpenCLCompiler, all_devices
from planner.plan import Program
from tests.runtime.plans import program


@pytest.fixture
def compiler(cpu):
    index = int(cpu.spec.partition(":")[2])
    if not opencl_target.is_pocl_cpu(all_devices()[index]):
        pytest.skip("the processor's driver is not PoCL")
    return OpenCLCompiler(index)


@pytest.fixture
def sources(monkeypatch):
    """Those that the driver is given."""
    given, real = [], cl.Program
    monkeypatch.setattr(cl, "Program", lambda context, source: given.append(source) or real(context, source))
    return given


def test_a_program_builds_at_once_behind_the_functions_that_it_names(compiler, sources):
    assert compiler(Program("test", discovery._TEST_SOURCES["opencl"], (32, 1, 1)))
    (source,) = sources
    assert "sqrt(float16" in source and "cbrt" not in source


def test_a_name_that_a_macro_puts_together_gets_the_whole_header(compiler, sources):
    plain = program("pasted", "float x", "x[i] = ROOT(cb)(x[i]);")
    pasted = dataclasses.replace(plain, source=f"#define ROOT(kind) kind##rt\n{plain.source}")
    assert compiler(pasted)
    assert sources[1:] == [pasted.source]


def test_an_error_names_the_programs_own_line(compiler):
    with pytest.raises(BuildFailed, match=r":4:\d+: .*undeclared identifier 'missing'"):
        compiler(program("faulty", "float x", "x[i] = missing;"))
