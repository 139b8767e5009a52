import json
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_atlas.contracts import GridData, KnownSpectrum, PairData
from lightning_atlas.data import RegionsDataModule
from lightning_atlas.data.sampling import PairLoader
from lightning_atlas.errors import InputError

# Not square, with a cell that no region covers and a region that meets no other.
SMALL = {"grid_size": [2, 4], "rectangles": [[0, 2, 0, 2], [1, 2, 1, 3], [0, 2, 3, 4]]}


@pytest.fixture(scope="module")
def from_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("layouts") / "layout.json"

    def load(content):
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return RegionsDataModule(path)

    return load


def test_the_default_layout_has_the_reference_spectrum(reference):
    data, expected = RegionsDataModule(), reference("regions.json")
    assert all(isinstance(data, contract) for contract in (GridData, KnownSpectrum, PairData))
    assert data.layout.rectangles.tolist() == expected["rectangles"]
    found = data.true_eigenvalues()[:16].tolist()
    assert found == pytest.approx(expected["eigenvalues_top16"], abs=1e-10, rel=0)


def test_pairs_follow_the_exact_chain(from_file):
    data = from_file(SMALL)
    inputs, p = data.grid_inputs()
    assert p[0].tolist() == pytest.approx([1 / 12, 1 / 12, 0, 1 / 6])
    assert p[1].tolist() == pytest.approx([1 / 12, 1 / 4, 1 / 6, 1 / 6])
    assert inputs[6].tolist() == [0, 1, 0, 0, 1, 0]

    views = torch.cat([torch.stack(pair) for pair in data.pair_batches("val", 40_000)], dim=1)
    anchor, positive = (views[:, :, None] == inputs).all(3).double()
    torch.testing.assert_close(
        anchor.T @ positive / 40_000, data.chain.p_positive, atol=6e-3, rtol=0
    )
    f, g = (data.true_eigenfunctions(view) for view in views)
    assert data.true_eigenvalues()[:2].tolist() == [1, 1]
    torch.testing.assert_close(f.T @ f / 40_000, torch.eye(3).double(), atol=0.03, rtol=0)
    torch.testing.assert_close(f.T @ g / 40_000, data.true_eigenvalues().diag(), atol=0.03, rtol=0)
    assert not data.true_eigenfunctions(inputs)[2].any()


def test_processes_share_one_global_batch_and_splits_differ():
    data = RegionsDataModule()
    source = data.pair_source("train")
    halves = [torch.stack(PairLoader(source, 4, [0], rank, 2).batch(3)) for rank in range(2)]
    assert torch.cat(halves, 1).equal(torch.stack(PairLoader(source, 8, [0]).batch(3)))
    samples = [("train", (0, 2)), ("train", (1, 2)), ("val", (0, 1)), ("test", (0, 1))]
    anchors = [data.pair_batches(split, 32, part)[0].anchor for split, part in samples]
    assert len(torch.stack(anchors).unique(dim=0)) == 4


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_layouts_saved_on_windows_read_the_same(from_file, encoding):
    text = json.dumps(SMALL | {"note": "café", "grid_size": [2.0, 4]}, indent=2, ensure_ascii=False)
    found = from_file(text.replace("\n", "\r\n").encode(encoding))
    assert found.chain.p_a_given_z.equal(from_file(SMALL).chain.p_a_given_z)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a layout"),
        (b'{"grid_size": [2, 4], "rect', "not a layout.*line 1"),
        pytest.param(b"[" * 100_000, "not a layout", id="deep"),
        ([1, 2], "not a layout"),
        ({"grid_size": [2, 4]}, "not a layout"),
        (SMALL | {"grid_size": [2, 10**6]}, "grid_size.*1 to 256"),
        (SMALL | {"grid_size": [True, 4]}, "true, 4.*whole numbers"),
        (SMALL | {"rectangles": []}, "1 to 1,024"),
        (SMALL | {"rectangles": [[0, 1, 0, 1], [0, 3, 0, 1]]}, "rectangle 2.*outside the grid"),
        (SMALL | {"rectangles": [[-1, 1, 0, 1]]}, "outside the grid"),
        (SMALL | {"rectangles": [[1, 1, 0, 1]]}, "is empty"),
        (SMALL | {"rectangles": [[0, 1.5, 0, 1]]}, "whole numbers"),
        (SMALL | {"rectangles": [[0, float("inf"), 0, 1]]}, "whole numbers"),
    ],
)
def test_a_bad_layout_is_named(from_file, content, message):
    with pytest.raises(InputError, match=rf"layout\.json.*{message}"):
        from_file(content)


def test_a_missing_layout_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.json: No such file"):
        RegionsDataModule(tmp_path / "absent.json")


@given(st.integers(0, 80), st.sampled_from(b'0123456789-.e[]{}," \x00\xff'))
def test_a_changed_byte_gives_a_chain_or_an_input_error(from_file, position, byte):
    content = bytearray(json.dumps(SMALL).encode())
    content[position % len(content)] = byte
    with suppress(InputError):
        assert from_file(bytes(content)).true_eigenvalues()[0] == 1
