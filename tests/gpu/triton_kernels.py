"""Compile each method's Triton kernels for an H100, with no GPU: python -m tests.gpu.triton_kernels

Inductor writes them with the code generator that CUDA uses, but for tensors on the CPU. So a GPU's
kernels may be fused otherwise, and none of these is run.
"""

import copy
import runpy
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import triton
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.graph import GraphLowering
from torch._inductor.output_code import MockFXGraphCacheOutput
from triton.backends.compiler import GPUTarget

from lightning_atlas.commands.check_ddp.cases import CASES, GPU_CASES
from lightning_atlas.gpu.compiled_loss import autocast
from lightning_atlas.methods import DIMUA

H100 = GPUTarget("cuda", 90, 32)
MODELS = {name: case for name, case in CASES.items() if "," not in name or "prior" in name}
MODELS |= {name: CASES[name] for name in CASES if name.endswith(("both losses", "corners"))}
MODELS |= GPU_CASES | {"DIMUA, the paper's encoder": partial(DIMUA, 4, 64)}


class _Written(BaseException):
    """Stops Inductor before it loads the kernels, which would need a device."""


def kernels_of(function, *inputs):
    """The source and argument types of each kernel of `function` and of its backward pass."""
    kernels, define = {}, TritonScheduling.define_kernel

    def record(scheduling, source, schedule, kernel):
        kernels[source] = kernel.triton_meta["signature"], kernel.triton_meta["constants"]
        return define(scheduling, source, schedule, kernel)

    def write_and_stop(lowering):
        lowering.codegen()
        raise _Written

    def write_but_run_eagerly(graph, *arguments, **options):
        eager = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        with suppress(_Written):
            compile_fx_inner(graph, *arguments, **options)
        return MockFXGraphCacheOutput(lambda tensors: eager(*tensors))

    torch.compiler.reset()
    with (
        torch._inductor.config.patch(cpu_backend="triton", fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
        patch("torch._inductor.scheduler.has_triton", return_value=True),
        patch("torch.utils._triton.triton_hash_with_backend", str),
        patch.object(TritonScheduling, "define_kernel", record),
        patch.object(GraphLowering, "compile_to_module", write_and_stop),
    ):
        backend = partial(compile_fx, inner_compile=write_but_run_eagerly)
        output = torch.compile(function, fullgraph=True, dynamic=False, backend=backend)(*inputs)
        if output.requires_grad:
            output.backward()
    return kernels


def compile_for_h100(kernels, folder):
    """Raises Triton's own error for a kernel that it refuses."""
    assert kernels, "Inductor wrote no Triton kernel."
    for source, (types, constants) in kernels.items():
        # The decorator before `triton.jit` is Inductor's autotuner, which needs the device.
        imports, body = source.split("@triton_heuristics")[0], source.split("@triton.jit")[-1]
        helpers = imports.replace("triton_helpers.set_driver_to_cpu()", "")
        path = Path(folder, f"kernel_{abs(hash(source))}.py")
        path.write_text(
            f"{helpers}@triton.jit{body}".replace("Placeholder.KERNEL_NAME", "kernel"), "utf-8"
        )
        blocks = {name: 16 for name in types if name.endswith("BLOCK")}
        kernel = runpy.run_path(str(path))["kernel"]
        triton.compile(triton.compiler.ASTSource(kernel, types, constants | blocks), H100)


def loss(model, anchor, positive):
    with autocast(anchor.device, bf16=True):
        return sum(model.loss_terms(anchor, positive).values())


def main(*names):
    with tempfile.TemporaryDirectory() as folder:
        for name in names or MODELS:
            model = MODELS[name]()
            views = torch.randint(256, (2, 8, *model.input_shape), dtype=torch.uint8)
            kernels = kernels_of(partial(loss, model), *(view.clone() for view in views))
            compile_for_h100(kernels, folder)
            print(f"{name}: {len(kernels)} kernels compile for sm_90", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
