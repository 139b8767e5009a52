import re

import numpy as np
import pytest
import torch
from lightning import LightningDataModule
from scipy.ndimage import gaussian_filter1d
from sklearn.metrics import adjusted_rand_score
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas.cli import main
from lightning_atlas.data import RegionsDataModule
from lightning_atlas.sizing.pieces import count_pieces, find_pieces
from lightning_atlas.sizing.suggestion import Suggestion, as_points
from tests import tiny


def clusters(shares, leak=0.0, count=8000):
    pieces = torch.multinomial(torch.tensor(shares), count, replacement=True)
    others = torch.where(torch.rand(count) < leak, pieces.flip(0), pieces)
    anchors, positives = (torch.rand(count, 2) + 3 * ids[:, None] for ids in (pieces, others))
    return anchors, positives, pieces


def test_the_spectrum_of_the_cells_is_the_exact_chains():
    data = RegionsDataModule()
    anchors, positives = map(torch.cat, zip(*data.pair_batches("train", 40_000), strict=True))
    # The plane's coordinates, in which a cell of the grid has neighbours.
    anchors, positives = (v.view(-1, 2, 30).argmax(2).float() for v in (anchors, positives))
    cells = anchors.unique(dim=0)
    found = find_pieces(anchors, positives, cells[torch.randperm(len(cells))]).eigenvalues
    torch.testing.assert_close(found[:8], data.true_eigenvalues()[:8], atol=0.04, rtol=0)


@pytest.mark.parametrize(("leak", "count"), [(0, 3), (0.01, 3), (0.2, 1)])
def test_unequal_pieces_are_found_unless_many_pairs_join_them(leak, count):
    anchors, positives, truth = clusters([0.7, 0.2, 0.1], leak)
    pieces = find_pieces(anchors, positives, anchors)
    assert pieces.count == count
    assert adjusted_rand_score(pieces.assign(anchors), truth) == (count == 3)


@pytest.mark.parametrize("rate", [1e-5, 1e-3, 4e-3, 1e-2])
def test_a_slow_line_or_ring_is_one_piece(rate):
    orders = torch.arange(60, dtype=torch.float64)
    for frequencies in (orders, (orders / 2).ceil()):
        assert count_pieces((-rate * frequencies**2).exp(), 20_000) == 1


def test_a_tiny_piece_gets_no_chart():
    suggestion = Suggestion.of(*clusters([0.5, 0.495, 0.005])[:2])
    assert (suggestion.pieces.count, suggestion.num_charts, suggestion.chart_dim) == (3, 2, 5)


@pytest.mark.parametrize("outliers", [3, 40])
def test_lone_pairs_are_no_pieces_and_hide_none(outliers):
    lone = 20 * torch.eye(outliers)
    anchors, positives = (
        torch.cat([lone, torch.nn.functional.pad(view, (0, outliers - 2))])
        for view in clusters([0.5, 0.5])[:2]
    )
    assert find_pieces(anchors, positives, anchors).count == 2


def test_a_lattice_is_doubted():
    points = torch.cartesian_prod(torch.arange(30.0), torch.arange(30.0))[torch.randperm(900)]
    suggestion = Suggestion.of(points, points.flip(0))
    assert 2 < suggestion.dimension.overall < 3  # Ties make it read high, as the docs say.
    assert "disagree" in suggestion.doubts()[0]


def test_large_images_are_averaged_down():
    frames = torch.full((3, 1, 210, 160), 7, dtype=torch.uint8)
    assert as_points(frames).equal(torch.full((3, 52 * 40), 7.0))


@pytest.mark.parametrize(
    ("dimensions", "flags"),
    [
        ("[1,2,3,5]", "--model.num_charts 4 --model.chart_dim 11 --model.specialise true\n"),
        ("[2]", "--model.num_charts 1 --model.chart_dim 5\n"),
    ],
)
def test_the_command_sizes_known_data(dimensions, flags, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["suggest", "--config", "manifolds.yaml", "--data.dimensions", dimensions]) == 0
    assert f"Suggestion: {flags}" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_the_command_reads_game_frames(capsys, atari_cache):
    game = tiny.BOXING | {"data_dir": atari_cache, "pretrain_steps": 800}
    assert main(["suggest", "-c", "dim_ua", *(f"--data.{k}={v}" for k, v in game.items())]) == 0
    assert "as 2,080 values each" in capsys.readouterr().out


class TwoSquares(LightningDataModule):
    def __init__(self, count: int = 3000):
        super().__init__()
        self.count = count

    def train_dataloader(self):
        return DataLoader(TensorDataset(*clusters([0.5, 0.5], count=self.count)[:2]), 700)


def test_the_command_reads_a_users_datamodule(capsys):
    command = ["suggest", "--config=manifolds.yaml", f"--data={__name__}.TwoSquares"]
    assert main([*command, "--num_pairs=2000"]) == 0
    printed = capsys.readouterr().out
    assert "Read 2,000 training pairs" in printed
    assert "--model.num_charts 2 --model.chart_dim 5" in printed
    assert main([*command, "--data.count=40"]) == 2
    assert "has 40 pairs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Start with a recipe"),
        ("--config manifold.yaml", "Did you mean 'manifolds.yaml'"),
        ("--config manifolds.yaml --num_pairs 3", "num_pairs must be at least"),
        ("--config manifolds.yaml --num_pairs 1000000000000", "Lower it"),
        ("--config manifolds.yaml --data.stepp 1", "step"),
        ("--config dim_ua.yaml --data.game Pnog", "Pong"),
    ],
)
def test_bad_input_is_refused(arguments, message, capsys):
    assert main(["suggest", *arguments.split()]) == 2
    assert message.casefold() in capsys.readouterr().err.casefold()


def test_overlapping_frame_stacks_count_as_overlapping_windows(capsys, tmp_path):
    signal = gaussian_filter1d(np.random.default_rng(0).normal(size=(3000, 2)), 6, axis=0)
    np.savez(path := tmp_path / "signal.npz", observations=signal)
    for flags in ("sequence --data.window=32", "trajectories --data.frame_stack=32"):
        assert main(["suggest", "-c", *flags.split(), f"--data.path={path}"]) == 0
    windows, stacks = map(float, re.findall(r"dimension: (\S+) overall", capsys.readouterr().out))
    assert stacks == pytest.approx(windows, rel=0.15)


def test_overlapping_windows_do_not_lower_the_dimension(capsys, tmp_path):
    """Windows that share no row are the reference. Those of a smooth signal lie along a curve."""
    signal = gaussian_filter1d(np.random.default_rng(0).normal(size=(60_000, 4)), 3, axis=0)
    found = []
    for rows, stride in ((60_000, 16), (4000, 1)):
        np.save(path := tmp_path / f"{rows}.npy", signal[:rows])
        data = [f"--data.path={path}", "--data.window=16", f"--data.stride={stride}"]
        assert main(["suggest", "-c", "sequence", *data]) == 0
        found += re.findall(r"dimension: (\S+) overall", capsys.readouterr().out)
    assert float(found[1]) > 0.7 * float(found[0])
