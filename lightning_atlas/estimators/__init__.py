"""scikit-learn estimators. They need the extra `sklearn`."""

from lightning_atlas.errors import optional_import

optional_import("sklearn", "sklearn", "PairEigenfunctions")

from lightning_atlas.estimators.pair_eigenfunctions import PairEigenfunctions  # noqa: E402

__all__ = ["PairEigenfunctions"]
