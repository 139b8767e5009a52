"""Published probe scores, to stand beside ours.

`published_f1.csv` is Table 1 of the poster for "Unsupervised State Representation Learning in
Atari" (Anand, Racah, Ozair, Bengio, Côté and Hjelm, 2019): F1 under a random policy. The probes'
scores weight episodes equally, and the majority class's weights frames.
"""

import csv
from importlib.resources import files

from lightning_atlas.data.atari.games import plain_name


def published_f1(game: str) -> dict[str, float] | None:
    """The F1 of each method (`majority`, `random_cnn`, `st_dim`, ...). None if there is none."""
    return _scores().get(plain_name(game))


def published_games() -> list[str]:
    return list(_scores())


def _scores() -> dict[str, dict[str, float]]:
    table = files(__package__).joinpath("published_f1.csv").read_text(encoding="utf-8")
    (_, *methods), *rows = csv.reader(table.splitlines())
    return {game: dict(zip(methods, map(float, scores), strict=True)) for game, *scores in rows}
