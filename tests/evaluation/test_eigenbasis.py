from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.eigenbasis import Eigenbasis
from lightning_atlas.spectral.kernel_pca import exact_kernel_pca
from lightning_atlas.storage import load_tensors, save_tensors
from tests.callbacks.rings import CHAIN, SIZE, VIEWS, KernelTable, Table

FORMAT_1 = Path(__file__).parent / "eigenbasis_format_1.pt"


def exact_basis(features, count=SIZE):
    model = KernelTable(features)
    spectrum = exact_kernel_pca(model.kernel, features, CHAIN.p_a, count)
    return Eigenbasis(model, spectrum, "kernel_embedding")


def test_the_principal_components_give_back_the_kernel():
    h = exact_basis(CHAIN.feature_map).principal_components(VIEWS)
    assert_close(h @ h.T, CHAIN.kernel.float(), atol=1e-4, rtol=0)


def test_the_saved_bases_of_two_models_can_be_aligned(tmp_path):
    h = CHAIN.eigenfunctions * CHAIN.eigenvalues.sqrt()
    bases = []
    for seed, columns in enumerate([[0, 1, 2, 3], [2, 1, 0, 7]]):
        basis = exact_basis(h[:, columns], 4)
        basis.save(tmp_path / f"{seed}.pt")
        bases.append(Eigenbasis.load(tmp_path / f"{seed}.pt", basis.model))
    sample = VIEWS.repeat_interleave((CHAIN.p_a * 5000).round().long(), 0).split(999)
    assert bases[0].alignment(bases[1], sample, top=3) == pytest.approx(1)
    assert bases[0].alignment(bases[1], sample) == pytest.approx(0.75, abs=1e-3)


def test_format_1_still_loads():
    basis = Eigenbasis.load(FORMAT_1, nn.Identity())
    inputs = torch.tensor([[1.0, 2.0]])
    assert basis.eigenvalues.tolist() == [1, 0.25]
    assert basis(inputs).tolist() == [[1, 7]]
    assert basis.principal_components(inputs).tolist() == [[1, 3.5]]
    assert basis.positive_functions(inputs).tolist() == [[1, -1.5]]
    with pytest.raises(InputError, match="reads 2 features"):
        basis(torch.zeros(1, 3))


def test_a_newer_format_or_another_file_is_refused(tmp_path):
    for content, message in [
        (load_tensors(FORMAT_1) | {"format": 2}, "format 2"),
        ({"format": 1}, "holds no eigenbasis"),
        ({k: v for k, v in load_tensors(FORMAT_1).items() if "norms" not in k}, "holds no eigen"),
    ]:
        save_tensors(content, tmp_path / "other.pt")
        with pytest.raises(InputError, match=message):
            Eigenbasis.load(tmp_path / "other.pt", nn.Identity())


def test_another_model_is_refused(tmp_path):
    exact_basis(CHAIN.feature_map).save(tmp_path / "basis.pt")
    with pytest.raises(InputError, match="other weights"):
        Eigenbasis.load(tmp_path / "basis.pt", KernelTable(1.01 * CHAIN.feature_map))
    with pytest.raises(InputError, match="Table has none"):
        Eigenbasis.load(tmp_path / "basis.pt", Table())
