"""What nvcc makes of every kernel for an H100. That needs no GPU."""

import json
import re
import shlex
import subprocess
from dataclasses import dataclass

import pytest
from launch import BUILD, ROOT

COMMANDS = {
    entry["file"]: shlex.split(entry["command"])
    for entry in json.loads((BUILD / "compile_commands.json").read_text())
    if "lockstep_kernels.dir" in entry["command"]
}
pytestmark = pytest.mark.skipif(not COMMANDS, reason="the build has no CUDA")
# A multiprocessor has 65,536 registers, and room for 2,048 threads.
MOST_REGISTERS = 64


@dataclass
class Kernel:
    name: str
    registers: int
    local_bytes: int  # For spills, and for arrays that could not stay in registers.
    ptx: str

    def has_types(self, *numbers):
        """Whether it is a typed variant whose slots all have one of these numbers in DType."""
        slots = re.search(r"Typed<\d+, ([^>]*)>", self.name)
        return slots and {int(n) for n in re.findall(r"DType\)(\d)", slots[1])} <= set(numbers)


def compile_for_hopper(source, folder):
    """Compiles a file with the options of the build's own kernels."""
    nvcc, *words = next(iter(COMMANDS.values()))
    options = [word for word in words if re.match(r"-(I|D|O|std|-expt|-fmad|-ftz)", word)]
    ptx = folder / "kernels.ptx"
    command = [nvcc, *options, "-arch=sm_90", "-Xptxas=-v", "-cubin", "-o", "kernels.cubin"]
    (folder / "kernels.cu").write_text(f'#include "{source}"\n')
    result = subprocess.run(
        [*command, "--keep", "kernels.cu"], cwd=folder, text=True, capture_output=True, check=False
    )
    assert result.returncode == 0, result.stderr
    bodies = dict(entry.split("(", 1) for entry in ptx.read_text().split(".entry ")[1:])
    reports = re.findall(
        r"Compiling entry function '(\w+)'.*?(\d+) bytes stack frame.*?Used (\d+) registers",
        result.stderr,
        re.DOTALL,
    )
    assert len(reports) == len(bodies) > 0
    names = subprocess.check_output(["c++filt", *[name for name, _, _ in reports]], text=True)
    return [
        Kernel(readable, int(registers), int(stack), bodies[name])
        for readable, (name, stack, registers) in zip(names.splitlines(), reports, strict=True)
    ]


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    assert len(COMMANDS) == len(list(ROOT.glob("ops/cuda/*.cu")))
    return [kernel for source in COMMANDS for kernel in compile_for_hopper(source, folder)]


def too_large(kernels):
    return [k.name for k in kernels if k.registers > MOST_REGISTERS or k.local_bytes > 0]


def test_registers_leave_half_occupancy_and_nothing_spills(kernels):
    for kernel in kernels:
        print(kernel.registers, kernel.name)
    assert too_large(kernels) == []


def test_a_kernel_that_is_too_large_is_found(tmp_path):
    source = tmp_path / "large.cuh"
    source.write_text("""
        #include "ops/cuda/launch.cuh"
        __device__ void rotate(float* values) {
          float own[100];
          for (int i = 0; i < 100; ++i) own[i] = values[i * 256 + threadIdx.x];
          __syncthreads();
          for (int i = 0; i < 100; ++i) values[i * 256 + (threadIdx.x + 1) % 256] = own[i];
        }
        __global__ void unbounded(float* values) { rotate(values); }
        LOCKSTEP_KERNEL spilling(float* values) { rotate(values); }
    """)
    assert len(too_large(compile_for_hopper(source, tmp_path))) == 2


def test_typed_variants_keep_no_code_for_other_types(kernels):
    fp32 = [kernel for kernel in kernels if kernel.has_types(0)]
    bf16 = [kernel for kernel in kernels if kernel.has_types(0, 1)]
    assert len(bf16) > len(fp32) > 25
    assert [kernel.name for kernel in fp32 if re.search(r"cvt\S*\.b?f16", kernel.ptx)] == []
    assert [kernel.name for kernel in bf16 if re.search(r"cvt\S*\.f16", kernel.ptx)] == []
    general = [kernel for kernel in kernels if re.search(r"Pointwise, \S*.*General", kernel.name)]
    assert general and all(re.search(r"cvt\S*\.f16", kernel.ptx) for kernel in general)


def test_typed_variants_keep_several_loads_in_flight(kernels):
    """Some stretch with no branch and no store holds two or more loads of whole vectors."""

    def most_in_flight(kernel):
        stretches = re.split(r"\bbra\b|\bst\.global|\$L__BB\w+:", kernel.ptx)
        return max(len(re.findall(r"ld\.global\S*\.v[24]\.", stretch)) for stretch in stretches)

    typed = [kernel for kernel in kernels if kernel.has_types(0, 1, 2)]
    assert len(typed) > 75
    assert [kernel.name for kernel in typed if most_in_flight(kernel) < 2] == []
