from lightning_atlas.data.atari.published import published_games
from lightning_atlas.reporting.closing_table import closing_table
from lightning_atlas.reporting.result_tables import published_table
from lightning_atlas.reporting.summary import split_scores

SUMMARY = {
    "method": "DIMUA",
    "data_module": "AtariARIDataModule",
    "seed": 3,
    "data": {
        "game": "pong",
        "pretrain_steps": 30_000,
        "probe_steps": 20_000,
        "published_f1": {"st_dim": 0.81, "random_cnn": 0.17},
    },
    "budget": {"steps": 625, "global_batch_size": 128, "seconds": 61.2},
    "metrics": {
        "val/probe/f1": 0.9,
        "test/loss": 2.5,
        "test/majority/f1": 0.1,
        "test/probe/f1": 0.6,
        "test/probe/f1/agent": 0.7,
        "test/untrained/probe/f1": 0.25,
    },
    "notes": ["The probe was capped."],
    "warnings": ["Too few pairs."],
}


def test_each_test_score_stands_beside_its_control():
    rows = closing_table(SUMMARY).partition("\n\n")[0].splitlines()
    assert [row.split() for row in rows[1:]] == [
        ["probe/f1", "0.600", "0.250"],
        ["majority/f1", "0.100"],
        ["loss", "2.500"],
    ]


def test_the_budget_is_compared_with_the_papers():
    text = " ".join(closing_table(SUMMARY).split())
    for part in ("625 steps of 128 pairs", "seed 3", "1.00% of the paper's", "ST-DIM 0.81"):
        assert part in text
    assert text.endswith("The probe was capped. Warning: Too few pairs.")


def test_a_run_without_a_paper_or_a_test_split_reports_its_validation():
    text = closing_table(
        SUMMARY | {"data_module": "OwnDataModule", "data": {}, "metrics": {"val/probe/f1": 0.9}}
    )
    assert text.startswith("DIMUA on Own, val split")
    assert "0.900" in text
    assert "paper" not in text


def test_the_score_beside_the_published_ones_is_by_episode_where_the_run_has_it():
    newer = {"test/probe/f1_by_episode": 0.64, "test/untrained/probe/f1_by_episode": 0.21}
    summary = SUMMARY | {"metrics": SUMMARY["metrics"] | newer}
    text = " ".join(closing_table(summary).split())
    assert "probe/f1_by_episode 0.640 0.210" in text
    assert "weight episodes, as probe/f1_by_episode does" in text
    table = published_table(summary, split_scores(summary))
    assert (table.header[1], table.rows[0][1]) == ("probe/f1_by_episode", "0.640")

    older = published_table(SUMMARY, split_scores(SUMMARY))
    assert (older.header[1], older.rows[0][1]) == ("probe/f1", "0.600")
    for text in (closing_table(SUMMARY), *older.notes[1:]):
        assert "only probe/f1, which weights frames" in " ".join(text.split())


def test_five_games_published_scores_are_of_other_variables():
    def is_marked(game):
        return "other variables" in closing_table(
            SUMMARY | {"data": SUMMARY["data"] | {"game": game}}
        )

    marked = list(filter(is_marked, published_games()))
    assert marked == ["pitfall", "pong", "qbert", "seaquest", "spaceinvaders"]


def test_a_difference_is_judged_by_its_standard_error():
    def table(trained, error):
        metrics = {"test/probe/f1": trained, "test/untrained/loss": 3.0}
        errors = {"test/probe/f1": {"error": error, "unit": "episodes", "count": 4 + bool(error)}}
        summary = SUMMARY | {"metrics": SUMMARY["metrics"] | metrics, "difference_errors": errors}
        return " ".join(closing_table(summary).split())

    assert "0.600 0.250 +0.350 ± 0.300 better" in table(0.6, 0.3)
    assert "0.600 0.250 +0.350 ± 0.400 within noise" in table(0.6, 0.4)
    assert "0.100 0.250 -0.150 ± 0.100 worse" in table(0.1, 0.1)
    assert "0.600 0.250 too few episodes" in table(0.6, None)
    assert "majority/f1 0.100 loss 2.500 3.000 no standard error" in table(0.6, 0.3)
    assert "5 episodes of this split. It covers that sample, not training" in table(0.6, 0.3)
    assert "No score here has a standard error" in closing_table(SUMMARY)
