"""Compiles kernels for a GPU that need not be present. Triton cannot do that in a process that interprets."""

import os
import re
import subprocess
import sys
import tempfile
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import fusestep
from fusestep.backends.triton import flat, merging, tiled
from fusestep.backends.triton.compiler import compile_function, load_functions
from fusestep.backends.triton.kernel import resources
from fusestep.backends.triton.source import generate
from fusestep.language.kinds import Per
from fusestep.linalg.kernels import newton_schulz as matrices
from fusestep.linalg.kernels.algebra import HalfAlgebra
from fusestep.linalg.kernels.launching import Launch, without_spills
from fusestep.runtime import function_ops
from tests.support.guards import BOTH
from tests.support.table import (
    ADAMW,
    BY_NAME,
    FORMATS,
    WITH_FUNCTIONS,
    WITH_REDUCTIONS,
    Algorithm,
    Formats,
    give_gradients,
    make_params,
    sample,
)

ALL = os.environ.get("FUSESTEP_TEST_ALL")
GEFORCES = ("sm_86", "sm_89", "sm_120")
SHARED_BYTES = 99 * 1024  # that those give a block
FLOAT64 = re.compile(r"\b(?:DADD|DMUL|DFMA|DSETP|DMNMX|MUFU\.\w+64H|[FI]2[FI]\S*\.F64|FRND\.F64)\b")
WIDE = {
    "ptx": (r"ld\.global\S*\.v(4\.b32|2\.b64)", r"st\.global\S*\.v(4\.b32|2\.b64)"),
    "amdgcn": ("(global|buffer)_load_dwordx4", "(global|buffer)_store_dwordx4"),
}
CLIP, TRACK = {"max_grad_norm": 1}, {"track_norms": True}
EVERYTHING = {"max_grad_norm": 1, "max_grad_value": 1, "skip_nonfinite": True, "ema_decay": 0.9}


class Case(NamedTuple):
    algorithm: Algorithm
    formats: Formats = FORMATS[0]
    options: dict | None = None
    shape: tuple = (4, 256)
    sparse: bool = False

    def __str__(self):
        return " ".join(map(str, self))

    def passes(self):
        (param,) = params = make_params([self.shape], dtype=self.formats.dtype)
        optimizer = self.algorithm.build(params, backend="torch", **self.formats.options, **self.options or {})
        give_gradients(0, params)
        if self.sparse:
            param.grad = param.grad.to_sparse(1)
        optimizer.step()
        info = optimizer._stepper.plan.params[0]
        for program in info.scheduled(writes_early=True).passes:
            yield program, dict(info.tiles)[program.domain] if program.tiled else None


def general_cases():
    cases = [Case(algorithm) for algorithm in sample(WITH_FUNCTIONS, 8, 2)]
    cases += [Case(BY_NAME["came"])]
    cases += [Case(ADAMW, formats) for formats in sample(FORMATS[1:4], 3, 1)]
    cases += [Case(each, FORMATS[2], BOTH) for each in sample((ADAMW, BY_NAME["adafactor_hf"], BY_NAME["prodigy"]), 3)]
    return cases + [Case(ADAMW, formats, EVERYTHING) for formats in sample((Formats(torch.float64), FORMATS[5]), 2)]


def cases_with_sums(turn):
    cases = [
        Case(ADAMW, FORMATS[2], TRACK),
        Case(BY_NAME["adafactor"], FORMATS[1]),
        Case(BY_NAME["adagrad"], options=CLIP | {"weight_decay": 0}, sparse=True),
        Case(ADAMW, FORMATS[1], TRACK),
        Case(BY_NAME["adafactor"], options=TRACK, shape=(40, 3, 3)),
        Case(BY_NAME["came"], FORMATS[2]),
        *(Case(algorithm, formats) for algorithm in WITH_REDUCTIONS[3:] for formats in FORMATS[:3]),
        Case(BY_NAME["came"], options=CLIP, shape=(256, 16)),
    ]
    return [Case(ADAMW, (FORMATS[1], FORMATS[0], FORMATS[6])[turn], CLIP), *sample(cases, len(cases), turn)]


def check_machine_code(kernel, label, elements=None):
    """`elements` is the fewest for which a thread goes through its code, so a loop's body counts in full."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.kernel)
        file.flush()
        options = ["-res-usage", "-sass"] if elements else ["-res-usage"]
        text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, *options, file.name], text=True)
    problems = []
    if spilled := int(re.search(r"STACK:(\d+)", text)[1]):
        problems.append(f"spills {spilled} bytes")
    if elements:
        assert "EXIT" in text, text
        if (count := len(FLOAT64.findall(text))) * 16 > elements:
            problems.append(f"has {count} float64 instructions for {elements} elements")
    if kernel.metadata.shared > SHARED_BYTES:
        problems.append(f"needs {kernel.metadata.shared} bytes of shared memory")
    return [f"{label} {problem}" for problem in problems]


def check_passes(case, target, only_sums):
    for program, tile in case.passes():
        if only_sums and not (program.sums or program.vector_sums):
            continue
        names = program.kernels if program.domain is Per.ELEMENT else ["elements"]
        if only_sums and not ALL:
            names = [name for name in names if name != "scalars"]
        for name, function in load_functions(generate(program, tile, target.backend == "cuda"), names).items():
            kernel = compile_function(function, target, *resources(program, tile, name))
            (language,) = WIDE.keys() & kernel.asm.keys()
            if name == "elements" and program.domain is Per.ELEMENT and case.shape[-1] % 16 == 0:
                for pattern in WIDE[language][: 2 if program.stored and not only_sums else 1]:
                    if language == "amdgcn" and program.blocked:
                        pattern = pattern.replace("x4", "x2")  # the one-warp tile, spread over a wave of 64 lanes
                    if not re.search(pattern, kernel.asm[language]):
                        yield f"{case} has no {pattern}"
            if language == "ptx":
                # The other two kernels run once for a tensor or a work item.
                counted = name in ("elements", "vector_sums") and case.formats.dtype is not torch.float64
                each = tiled._TILE_ELEMENTS // tiled.THREADS if tile else flat.tiling(program).per_thread
                yield from check_machine_code(kernel, f"{case}: {name}", each if counted else None)


def specialised(function, arguments):
    """Describes a launch as Triton would specialise it."""
    signature, constants, attributes = {}, {}, {}
    for param, value in zip(function.params, arguments, strict=True):
        if isinstance(value, torch.Tensor):
            kind = "*" + str(value.dtype).replace("torch.bfloat", "bf").replace("torch.float", "fp")
            kind = kind.replace("torch.int", "i")
        elif isinstance(value, float):
            kind = "fp32"
        elif param.is_constexpr or value in (1, None):
            kind, constants[param.name] = "constexpr", value
        else:
            kind = "i32"
        signature[param.name] = kind
        if kind[0] == "*" or (kind == "i32" and value % 16 == 0):
            attributes[param.num,] = [["tt.divisibility", 16]]
    return ASTSource(function, signature, constants, attributes)


def compiled(source, target, warps, stages):
    def compile_with(**options):
        return triton.compile(source, target=target, options={"num_stages": stages, **options})

    return without_spills(compile_with, warps)


def check_shampoos_kernels(target, turn):
    """Compiles what a step of KLShampoo launches, for whole tiles, and for blocks that are padded and not aligned."""
    sources = {}

    def bind(launch, operands, backwards):
        source = specialised(launch._kernel, (*operands, 7, *launch._sizes))
        sources[source.hash()] = source, launch._warps, launch._stages
        return lambda: None

    with (
        mock.patch.object(Launch, "bind", bind),
        mock.patch.object(function_ops, "algebra_for", lambda *_: HalfAlgebra()),
    ):
        params = make_params([(512, 512), (16, 921)])
        give_gradients(0, params)
        fusestep.KLShampoo(params, backend="torch").step()
    for source, *options in sample(sources.values(), 6, turn):
        yield from check_machine_code(compiled(source, target, *options), f"{source.name} {source.constants}", 32)


def check_matrix_kernels(target, turn):
    """Compiles the launches that Newton-Schulz would bind."""

    def launch(function, grid, *arguments):
        source = specialised(function, arguments)
        kernel = compiled(source, target, 4, 3)
        return check_machine_code(kernel, f"{function.__name__} of {tuple(arguments[0].shape)}", 32)

    matrices._launch = launch
    for size, inner in sample([(512, 1024), (528, 1040), (515, 1001)], 3, turn):
        batch, gram = torch.empty(1, size, inner, dtype=torch.bfloat16), torch.empty(1, size, size, dtype=torch.float16)
        x = batch.view(torch.float16)
        for problems in matrices.normalise(batch, x, 1e-7):
            yield from problems
        for a, addend in sample([(gram, (1.0, gram)), (x, None), (x.view(1, inner, size).mT, None)], 3, turn):
            yield from matrices.symmetric_product(a, a.mT, gram, 0.5, addend)


def check_merging(target):
    for function, threads in merging.THREADS.items():
        kernel = compile_function(function, target, threads, None)
        if target.backend == "cuda":
            yield from check_machine_code(kernel, function.__name__)


def check(gpu):
    target = GPUTarget("cuda", int(gpu[3:]), 32) if gpu.startswith("sm_") else GPUTarget("hip", gpu, 64)
    problems = []
    if ALL or gpu not in GEFORCES:
        problems += [problem for case in general_cases() for problem in check_passes(case, target, False)]
        problems += check_merging(target)
    if ALL or gpu in GEFORCES:
        turn = GEFORCES.index(gpu) if gpu in GEFORCES else 0
        problems += [problem for case in cases_with_sums(turn) for problem in check_passes(case, target, True)]
        if target.backend == "cuda" and (ALL or turn == 0):
            problems += [*check_matrix_kernels(target, turn), *check_shampoos_kernels(target, turn)]
    return [f"{gpu}: {problem}" for problem in problems]


if __name__ == "__main__":
    sys.exit("\n".join(problem for gpu in sys.argv[1:] for problem in check(gpu)) or 0)
