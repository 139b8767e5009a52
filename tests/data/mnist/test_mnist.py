import gzip
import hashlib
import itertools
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from torchvision.datasets import MNIST

from lightning_atlas import storage
from lightning_atlas.contracts import KnownSpectrum, LabelledData
from lightning_atlas.data import MNISTDataModule, cache
from lightning_atlas.data.mnist import pixel_spectrum
from lightning_atlas.data.mnist.pixel_views import Posterior, draw_counts, pixel_probabilities
from lightning_atlas.data.sampling import PairLoader
from lightning_atlas.errors import InputError, StorageError
from lightning_atlas.spectral.chain import FiniteChain
from lightning_atlas.storage import load_tensors, save_tensors
from tests.data.serving import serving


def write_mnist(root):
    """Each image is one bright pixel: in the row of its digit, and in a column for its split."""
    folder = Path(root, "MNIST", "raw")
    folder.mkdir(parents=True)
    for prefix, columns in [("train", [0] * 64 + [1] * 46 + [2] * 10), ("t10k", [3] * 30)]:
        count = len(columns)
        digits = np.arange(count, dtype=np.uint8) % 10
        images = np.zeros((count, 28, 28), np.uint8)
        images[np.arange(count), digits, columns] = 255
        header = struct.pack(">4I", 0x803, count, 28, 28)
        (folder / f"{prefix}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        header = struct.pack(">2I", 0x801, count)
        (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(header + digits.tobytes())
    return folder


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    monkeypatch.setattr(MNIST, "mirrors", [f"{Path(__file__).with_name('none').as_uri()}/"])


@pytest.fixture
def make_data(tmp_path, monkeypatch):
    monkeypatch.setattr(pixel_spectrum, "data_folder", lambda _: tmp_path / "user-cache")
    write_mnist(tmp_path / "data")
    return lambda **options: MNISTDataModule(tmp_path / "data", **{"num_images": 64} | options)


def test_pixel_probabilities_equal_scipys_blur():
    images = torch.randint(256, (3, 28, 28), dtype=torch.uint8) * (torch.rand(3, 28, 28) < 0.1)
    blurred = gaussian_filter(images.double().numpy(), (0, 2, 2), mode="constant", truncate=14)
    expected = 0.9 * blurred / blurred.sum((1, 2), keepdims=True) + 0.1 / 784
    np.testing.assert_allclose(pixel_probabilities(images, 2, 0.1), expected.reshape(3, -1), 1e-5)
    np.testing.assert_allclose(pixel_probabilities(0 * images, 2, 0), 1 / 784, 1e-5)


@pytest.mark.parametrize("k", [3, 40])
def test_counts_are_multinomial_and_independent(k):
    p = torch.tensor([0.5, 0.3, 0.0, 0.2])
    counts = draw_counts(
        torch.stack([p, p.flip(0)]).repeat(20_000, 1), k, 2, np.random.default_rng(0)
    )
    assert (counts.sum(2) == k).all()
    assert not counts[:, 1::2, 1].any()
    both_views = torch.cat(list(counts[:, ::2]), dim=1)
    torch.testing.assert_close(both_views.mean(0) / k, p.repeat(2), atol=0.01, rtol=0)
    expected = torch.block_diag(*[p.diag() - p.outer(p)] * 2)
    torch.testing.assert_close(both_views.T.cov() / k, expected, atol=0.01, rtol=0)


def test_the_spectrum_equals_that_of_a_chain_small_enough_to_list():
    probabilities = (1.5 * torch.randn(100, 6)).softmax(1)
    draws = torch.tensor(list(itertools.combinations_with_replacement(range(6), 5)))
    views = torch.nn.functional.one_hot(draws).sum(1).float()
    likelihood = torch.distributions.Multinomial(5, probabilities[:, None]).log_prob(views).exp()
    chain = FiniteChain(torch.full([100], 0.01), likelihood)

    posterior = Posterior(probabilities)
    torch.testing.assert_close(posterior(views), (likelihood / likelihood.sum(0)).T)
    spectrum = pixel_spectrum.compute_spectrum(probabilities, 5)
    torch.testing.assert_close(spectrum.eigenvalues[:12], chain.eigenvalues[:12], atol=0.02, rtol=0)
    functions = posterior.mean(spectrum.coefficients, views)[:, :6]
    cosines = functions.T @ (chain.p_a[:, None] * chain.eigenfunctions[:, :6])
    torch.testing.assert_close(cosines @ cosines.T, torch.eye(6).double(), atol=0.05, rtol=0)


def test_views_that_identify_their_image_have_every_eigenvalue_1():
    spectrum = pixel_spectrum.compute_spectrum(torch.randn(64, 8).softmax(1), 100_000)
    assert spectrum.eigenvalues.tolist() == pytest.approx([1] * 32, abs=1e-4)


def test_real_eigenfunctions_are_orthonormal_and_meet_equation_4(real_data, tmp_path):
    (tmp_path / "MNIST").symlink_to(real_data / "MNIST")
    data = MNISTDataModule(tmp_path, num_images=200)
    views = torch.cat([torch.stack(pair) for pair in data.pair_batches("test", 20_000)], dim=1)
    f, g = (data.true_eigenfunctions(view) for view in views)
    assert f.shape == (20_000, 32)
    torch.testing.assert_close(f.T @ f / len(f), torch.eye(32).double(), atol=0.15, rtol=0)
    discrepancy = (f - g).square().mean(0)[:10]
    torch.testing.assert_close(discrepancy, 2 - 2 * data.true_eigenvalues()[:10], atol=0.08, rtol=0)


def test_pairs_are_views_of_one_of_the_first_images(make_data):
    data = make_data(k=7, blur_sigma=0, epsilon=0)
    assert all(isinstance(data, contract) for contract in (KnownSpectrum, LabelledData))
    for split in ("train", "val", "test"):
        anchor, positive = data.pair_batches(split, 200)[0]
        assert (anchor.shape, anchor.dtype) == ((200, 1, 28, 28), torch.float32)
        assert anchor.equal(positive)
        assert (anchor[:, 0, :10, 0].amax(1) == 7).all()
        assert len(anchor.unique(dim=0)) == 10


def test_processes_share_one_global_batch(make_data):
    source = make_data().pair_source("train")
    halves = [torch.stack(PairLoader(source, 4, [0], rank, 2).batch(3)) for rank in range(2)]
    assert torch.cat(halves, 1).equal(torch.stack(PairLoader(source, 8, [0]).batch(3)))


@pytest.mark.parametrize(
    ("num_images", "split", "size", "columns"),
    [
        (64, "train", 64, {0}),
        (120, "train", 110, {0, 1}),
        (120, "val", 10, {2}),
        (64, "test", 30, {3}),
    ],
)
def test_labelled_splits_hold_different_images(make_data, num_images, split, size, columns):
    data = make_data(num_images=num_images, blur_sigma=0, epsilon=0)
    ((views, digits),) = data.labelled_batches(split)
    _, _, rows, found_columns = views.nonzero().T
    assert digits.shape == (size, 1)
    assert rows.equal(digits[:, 0])
    assert set(found_columns.tolist()) == columns
    assert (
        make_data().labelled_batches(split)[0][0].equal(make_data().labelled_batches(split)[0][0])
    )


@pytest.fixture
def computations(monkeypatch):
    """Stands in for the computation, and lists the k of each call."""
    calls = []

    def compute(probabilities, k):
        calls.append(k)
        return pixel_spectrum.Spectrum(torch.tensor([1, 1 / k]), torch.ones(len(probabilities), 2))

    monkeypatch.setattr(pixel_spectrum, "compute_spectrum", compute)
    return calls


def test_each_setting_is_computed_once(make_data, computations):
    settings = [{}, {"k": 4}, {"epsilon": 0.2}, {"blur_sigma": 1}, {"num_images": 65}]
    for options in 2 * settings:
        make_data(**options).true_eigenvalues()
    assert len(computations) == len(settings)


def test_a_damaged_cache_is_rebuilt_and_a_newer_one_refused(make_data, computations, tmp_path):
    expected = make_data().true_eigenvalues()
    (path,) = tmp_path.glob("data/mnist-spectra/*.pt")
    content = load_tensors(path)
    path.write_bytes(path.read_bytes()[:200])
    assert make_data().true_eigenvalues().equal(expected)
    path.write_bytes(path.read_bytes().replace(expected.numpy().tobytes(), bytes(8)))
    assert make_data().true_eigenvalues().equal(expected)
    assert len(computations) == 3
    save_tensors(content | {"format": 2}, path)
    with pytest.raises(InputError, match=f"{path.name} has format 2"):
        make_data().true_eigenvalues()


def test_a_read_only_data_dir_is_left_alone(make_data, computations, tmp_path, monkeypatch):
    folder = tmp_path / "data"

    def exclusive(path):
        if path.is_relative_to(folder):
            raise StorageError("read-only")
        return storage.exclusive(path)

    monkeypatch.setattr(cache, "exclusive", exclusive)
    before = set(folder.rglob("*"))
    for _ in range(2):
        make_data().prepare_data()
        make_data().true_eigenvalues()
    assert set(folder.rglob("*")) == before
    assert len(computations) == 1


def test_a_failed_download_says_where_to_put_the_files(tmp_path):
    with pytest.raises(InputError, match="Cannot download") as error:
        MNISTDataModule(tmp_path).prepare_data()
    assert "t10k-labels-idx1-ubyte" in str(error.value)
    assert str(tmp_path / "MNIST" / "raw") in str(error.value)
    assert len(str(error.value).splitlines()) == 2


def test_missing_files_are_downloaded_once_from_a_mirror_that_has_them(tmp_path, monkeypatch):
    originals = {path.name: path.read_bytes() for path in write_mnist(tmp_path / "all").iterdir()}
    files = {f"{name}.gz": gzip.compress(content) for name, content in originals.items()}
    sums = [(name, hashlib.md5(content).hexdigest()) for name, content in files.items()]
    monkeypatch.setattr(MNIST, "resources", sums)
    with serving(files) as (address, requests):
        monkeypatch.setattr(MNIST, "mirrors", [*MNIST.mirrors, address])
        for _ in range(2):
            MNISTDataModule(tmp_path).prepare_data()
    assert sorted(requests) == sorted(files)
    assert {path.name: path.read_bytes() for path in tmp_path.glob("MNIST/raw/*")} == originals


def test_gzipped_files_read_the_same(make_data, tmp_path):
    expected = make_data().labelled_batches("test")[0]
    for path in list(tmp_path.glob("data/MNIST/raw/*")):
        path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    torch.testing.assert_close(make_data().labelled_batches("test")[0], expected)


@pytest.mark.parametrize("length", [0, 6, 16, 5000])
def test_a_cut_off_file_is_named(make_data, tmp_path, length):
    path = tmp_path / "data/MNIST/raw/train-images-idx3-ubyte"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=f"{path.name} is cut off"):
        make_data().train_dataloader().batch(0)


@pytest.mark.parametrize(
    "options",
    [{"k": 0}, {"epsilon": 1}, {"blur_sigma": -1}, {"num_images": 3}, {"num_images": 121}],
    ids=str,
)
def test_bad_arguments_are_named(make_data, options):
    with pytest.raises(InputError, match=f"^{next(iter(options))} "):
        make_data(**options).train_dataloader().batch(0)
