import pytest
import torch

from lightning_atlas.randomness import hashed_uniform

triton = pytest.importorskip("triton")


def test_the_noise_compiles_for_an_h100_and_a_64_bit_index_does_not(tmp_path):
    from tests.gpu.triton_kernels import compile_for_h100, kernels_of

    key = torch.tensor([3])
    compile_for_h100(kernels_of(lambda key: hashed_uniform(key, 4096), key), tmp_path)
    too_wide = kernels_of(lambda key: key + torch.arange(4096) * -(2**62 + 1), key)
    with pytest.raises(triton.CompilationError):
        compile_for_h100(too_wide, tmp_path)
