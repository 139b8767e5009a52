import pytest
import torch

from lightning_atlas.precision import float64_device, tf32, without_tf32

OPERATIONS = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn


def switches():
    return [operation.fp32_precision for operation in OPERATIONS]


@pytest.mark.parametrize(
    "program",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
    ],
)
def test_tf32_is_off_inside_and_as_the_program_had_it_afterwards(program):
    at_first = switches()
    with tf32(True):
        program()
        before = switches(), torch.get_float32_matmul_precision()
        with without_tf32():
            assert switches() == ["ieee"] * 3
            assert not torch.backends.cudnn.allow_tf32
            assert not torch.backends.cuda.matmul.allow_tf32
        assert (switches(), torch.get_float32_matmul_precision()) == before
    assert switches() == at_first


def test_float64_maths_leaves_only_a_device_that_lacks_it():
    found = [str(float64_device(name)) for name in ("cpu", "cuda:1", "mps:0")]
    assert found == ["cpu", "cuda:1", "cpu"]
