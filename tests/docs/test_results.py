"""The paper's table in the manual and the README, against the runs that it sums up."""

from pathlib import Path

import pandas as pd

ROOT = Path(__file__).parents[2]


def test_the_published_models_rows_are_those_of_their_runs():
    runs = pd.read_csv(ROOT / "docs/results/atari_10k.csv")
    assert (runs["steps"] == 10_000).all()
    scores = ["f1_by_episode", "untrained_f1_by_episode"]
    table = runs.pivot(index="game", columns="recipe", values=scores)
    table = table[[(score, recipe) for recipe in ("st_dim", "dim_ua") for score in scores]].dropna()
    assert len(table) == 19
    page, readme = ((ROOT / name).read_text("utf-8") for name in ("docs/results.md", "README.md"))
    for row in table.to_numpy():
        assert "| {:.3f} | {:.3f} | {:.3f} | {:.3f} |".format(*row) in page
    for means in table.mean().to_numpy().reshape(2, 2):
        assert "| {:.3f} | {:.3f} |".format(*means) in readme
