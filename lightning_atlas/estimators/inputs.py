"""Checking what `fit`, `score` and `transform` are given: a recording, a list of them, or pairs."""

from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import validate_data

from lightning_atlas.errors import InputError


def is_list_of_recordings(X: Any) -> bool:
    """A list of rows is one recording, as everywhere in scikit-learn."""
    return isinstance(X, list | tuple) and len(X) > 0 and np.ndim(X[0]) >= 2


def checked_rows(estimator: BaseEstimator, X: Any, reset: bool) -> np.ndarray:
    """Finite numbers, with the columns that `estimator` has recorded, or records on `reset`."""
    if torch.is_tensor(X):
        X = X.detach().cpu().numpy()
    if np.ma.is_masked(X):  # scikit-learn would read what lies under the mask.
        raise InputError("X has masked values. Fill them in, or pass the stretches between them.")
    dtypes = [np.float64, np.float32, np.uint8]
    rows = validate_data(estimator, X, reset=reset, dtype=dtypes, allow_nd=True)
    if rows.ndim > 4:
        raise InputError(
            f"X has shape {list(rows.shape)}, and a row can be no more than an image, [channels, "
            "height, width]. If X holds several recordings, pass list(X)."
        )
    return rows


def checked_parts(
    estimator: BaseEstimator, X: Any, positives: Any, reset: bool
) -> list[np.ndarray]:
    """The recordings, or else the anchors and their positives."""
    if positives is not None:
        given = [X, positives]
    elif is_list_of_recordings(X):
        given = list(X)
        if isinstance(X, tuple) and len(X) == 2 and np.shape(X[0]) == np.shape(X[1]):
            raise InputError(
                "A tuple of two equal shapes may be pairs or recordings. Pass pairs as "
                "(anchors, positives=positives), and recordings in a list."
            )
    else:
        given = [X]
    parts = [checked_rows(estimator, part, reset and not i) for i, part in enumerate(given)]
    first = parts[0]
    if positives is not None and parts[1].shape != first.shape:
        raise InputError(
            f"X has shape {list(first.shape)} and positives has {list(parts[1].shape)}. Give one "
            "positive for each row of X."
        )
    if len({part.shape[1:] for part in parts}) > 1:
        raise InputError("The recordings' rows differ in shape. Bring them to one shape.")
    if positives is None and first.ndim == 3:
        raise InputError(
            f"X has shape {list(first.shape)}, and a recording is [time, channels] or [time, "
            "channels, height, width]. Pass trials as a list of [time, channels] arrays, grey "
            "frames as X[:, None], and coordinates as X.reshape(len(X), -1)."
        )
    return parts


class OneRecordingMixin(TransformerMixin):
    def transform(self, X: Any) -> Any:
        return self._transform_recording(X)  # scikit-learn wraps this for `set_output`.


class RecordingListMixin:
    """Goes before `OneRecordingMixin`. It is no TransformerMixin, so its lists are not wrapped."""

    def transform(self, X: Any) -> Any:
        """The eigenfunctions at every row, `[len(X), n_components]`. A list gives a list.

        A row gets the window whose middle row it is. Rows too near an end for that get the
        recording's first or last whole window.
        """
        transform = super().transform  # type: ignore[misc]
        return [transform(each) for each in X] if is_list_of_recordings(X) else transform(X)

    def fit_transform(self, X: Any, y: Any = None, **fit_params: Any) -> Any:
        """`fit`, then `transform` of the same X."""
        return self.fit(X, y, **fit_params).transform(X)  # type: ignore[attr-defined]
