import base64
import json
import shlex
from pathlib import Path

import pytest
from matplotlib.colors import to_hex

from lightning_atlas.cli import main
from lightning_atlas.reporting.figures import curves
from lightning_atlas.reporting.metrics_file import read_history
from lightning_atlas.reporting.probe_views import ProbeScores
from lightning_atlas.reporting.report import write_report
from lightning_atlas.reporting.style import CONTROL, LEARNED, new_figure, png_bytes
from lightning_atlas.reporting.summary import read_summary, split_scores
from tests import tiny
from tests.reporting.stored_runs import HOSTILE, PONG_RUN, Page, stored_run


def report_of(folder):
    write_report(folder)
    return Page(folder / "report.html")


def embedded(page):
    prefix = "data:image/png;base64,"
    return [
        base64.b64decode(a.removeprefix(prefix)) for a in page.addresses if a.startswith(prefix)
    ]


def test_an_atari_report_has_each_score_beside_its_controls(tmp_path):
    folder = stored_run(tmp_path / "run", warnings=["Too few pairs."])
    (folder / "figures").mkdir()
    png = png_bytes(new_figure(size=(1, 1))[0])
    for name in ("chart_usage", "spectrum_eigenvalues", "spectrum_extremes", "of_a_stranger"):
        (folder / "figures" / f"{name}.png").write_bytes(png + name.encode())
    page = report_of(folder)

    expected = "Warnings Result Curves Probes Charts Spectrum Eigenfunctions More Reproduce"
    assert page.headings == expected.split()
    assert page.row("probe/f1")[1:] == ["0.666", "0.404"]
    assert "No better than untrained" in page.row("whitened_probe/f1")[0]
    assert "No better than untrained" not in page.row("probe/f1")[0]
    assert page.row("ST-DIM") == ["ST-DIM", "0.81"]
    assert page.row("agent") == ["agent", "0.284", "0.017", "0.483", "0.570", "0.017"]
    assert page.row("ball_x")[:4] == ["ball_x", "small_object", "0.684", "0.307"]
    assert "Too few pairs." in page.text
    assert "800 steps of 64 pairs" in page.text
    assert "capped at epoch 12" in page.text
    assert sorted(embedded(page)) == sorted(p.read_bytes() for p in folder.glob("figures/*.png"))
    assert all(address.startswith(("data:", "#")) for address in page.addresses)
    assert not page.tags & {"script", "link", "iframe"}


@pytest.mark.filterwarnings("error")
def test_a_users_text_stays_text(tmp_path):
    def rename(summary):
        for row in summary["tables"]["probe"]:
            row |= {"variable": HOSTILE + row["variable"], "categories": ""}
        metrics = summary["metrics"].items()
        summary["metrics"] = {k: v for k, v in metrics if "/f1/" not in k and "/accuracy/" not in k}
        summary["tables"][HOSTILE] = [{HOSTILE: HOSTILE}]
        summary["data"]["path"] = HOSTILE + "\udcff"  # A file name that is not UTF-8.

    words = {"recipe": HOSTILE, "notes": [HOSTILE], "warnings": [HOSTILE], "method": HOSTILE}
    folder = stored_run(tmp_path / "<i>", flags=["--data.path", HOSTILE], edit=rename, **words)
    page = report_of(folder)
    assert not page.tags & {"script", "i"}
    assert page.row(HOSTILE + "ball_x")[1] == "0.684"
    assert shlex.split(page.code[0])[-1] == HOSTILE
    assert (folder / "figures" / "probe_f1.png").is_file()


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        (["fit -c a --run_name x --seed_everything 1"], ["fit -c a --seed_everything 1"]),
        (["fit -c a --run_name=x", "fit --ckpt_path p"], ["fit -c a"]),
        (["fit -c a --run_name x", "fit -c a --run_name x --ckpt_path p"], ["fit -c a"]),
        (["fit -c a", "fit --ckpt_path p --x 9"], ["fit -c a", "fit --ckpt_path p --x 9"]),
        (["fit -c a", "test --ckpt_path p"], ["fit -c a", "test --ckpt_path p"]),
    ],
)
def test_the_commands_can_be_typed_again(tmp_path, commands, expected):
    *earlier, last = (f"lightning-atlas {command}" for command in commands)
    changes = {"command": last, "earlier_commands": earlier, "tables": {}}
    folder = stored_run(tmp_path / "run", edit=lambda summary: summary.update(changes))
    (folder / "metrics.csv").unlink()
    assert report_of(folder).code[:-1] == [f"lightning-atlas {command}" for command in expected]


def test_a_summary_alone_is_enough(tmp_path):
    folder = stored_run(tmp_path / "run", metrics={}, tables={"probe": []})
    (folder / "config.yaml").unlink()
    (folder / "metrics.csv").write_bytes(b"\0\xff")
    (folder / "figures").mkdir()
    (folder / "figures" / "chart_usage.png").touch()
    page = report_of(folder)
    assert page.headings == ["Result", "Reproduce"]


def test_history_survives_a_kill_and_a_resume(tmp_path):
    path = tmp_path / "metrics.csv"
    path.write_text("step,train/loss,val/loss\n9,3,\n19,2,\n19,,2.5\n29,nan,\n19,1.5,\n3,9\n39,1e")
    assert read_history(path) == {"train/loss": {10: 3, 20: 1.5}, "val/loss": {20: 2.5}}


def test_a_long_curve_is_drawn_as_the_means_of_its_stretches():
    (axes,) = curves.loss_figure({"train/loss": {s: 2.0 * s for s in range(1, 100_001)}}).axes
    steps, values = axes.lines[0].get_data()
    assert len(steps) == 500
    assert (steps[0], steps[-1]) == (100.5, 99_900.5)
    assert list(values) == [2 * step for step in steps]


def test_the_probe_figure_draws_the_summarys_numbers():
    summary = read_summary(PONG_RUN)
    scores = ProbeScores.of("f1", summary["tables"]["probe"], split_scores(summary))
    for axes, probe in zip(scores.figure().axes, ("probe", "whitened_probe"), strict=True):
        for colour, prefix in ((LEARNED, "test"), (CONTROL, "test/untrained")):
            bars = [b for b in axes.patches if to_hex(b.get_facecolor()) == colour.lower()]
            names = [f"{prefix}/{probe}/f1/{category}" for category in scores.by_category]
            assert len(bars) == 4
            assert [bar.get_width() for bar in bars] == [summary["metrics"][n] for n in names]


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
def test_real_runs_are_reported_reproduced_and_compared(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("small.json").write_text('{"grid_size": [3, 3], "rectangles": [[0,2,0,3], [1,3,0,3]]}')
    spectrum = {"class_path": "lightning_atlas.callbacks.KernelPCA"}
    spectrum["init_args"] = {"num_components": 2, "num_held_out_pairs": 200}
    flags = [*tiny.FEW_STEPS, "--data.layout=small.json", "--trainer.val_check_interval=2"]
    flags.append(f"--trainer.callbacks={json.dumps([spectrum])}")
    assert main(["fit", "--config=regions_spectral.yaml", *flags, "--run_name=first"]) == 0
    page = Page(Path("runs/first/report.html"))
    assert {"Curves", "Spectrum", "Eigenfunctions"} <= set(page.headings)
    assert "More" not in page.headings, "A figure or a table has no place of its own."
    assert len(embedded(page)) == len(list(Path("runs/first/figures").iterdir()))

    assert main(shlex.split(page.code[0])[1:]) == 0
    (again,) = Path("runs").glob("regions_spectral-*")
    assert read_summary(again)["metrics"] == read_summary(Path("runs/first"))["metrics"]

    assert main(["validate", "--ckpt_path=runs/first/checkpoints/last.ckpt", "--run_name=v"]) == 0
    validated = Page(Path("runs/v/report.html"))
    assert "Scores on the val split" in validated.text
    assert validated.code[0] == page.code[0]

    capsys.readouterr()
    assert main(["report", "runs", "--csv", "-"]) == 0
    _, *rows = capsys.readouterr().out.splitlines()
    assert [row.partition(",")[0] for row in rows] == ["regions_spectral"] * 2  # Test and val.
