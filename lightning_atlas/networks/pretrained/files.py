"""Finding a pretrained model's files, in a folder or on the Hugging Face Hub."""

import hashlib
import json
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from lightning_atlas.errors import InputError, nearest, optional_import

_SETTINGS = ["config.json", "preprocessor_config.json", "processor_config.json"]
_WEIGHTS = ["model.safetensors", "model-*-of-*.safetensors"]
_SHARD_INDEX = "model.safetensors.index.json"


class _BarIfSlow(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 2, "disable": None})


def library(module: str) -> Any:
    return optional_import(module, "pretrained", "A pretrained model")


def names_a_model(name: str) -> bool:
    """Whether it has the form of `owner/model`, of timm's `architecture.tag` or of a folder."""
    return "/" in name or "." in name or Path(name).is_dir()


class ModelFiles:
    """Only the settings are downloaded until the weights are asked for, and never code or pickles.

    Args:
        name: A folder, a repository on the Hub, or a model's name in timm.
    """

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, Path(name).expanduser()
        self.repository: str | None = None
        self._config_from_timm: dict[str, Any] | None = None
        if not (name and self.folder.is_dir()):
            self.repository, self._config_from_timm = _repository(name)
            self.folder = self._download(_SETTINGS)

    @property
    def origin(self) -> str:
        if self.repository:
            return f"{self.repository} on the Hugging Face Hub, revision {self.folder.name[:12]}"
        return f"the folder {self.folder.resolve()}"

    def config(self) -> dict[str, Any]:
        try:
            path = self.folder / "config.json"
            return self._config_from_timm or dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"{self.name} has no readable config.json. Name a model that transformers' "
                "save_pretrained or timm's save_for_hf wrote."
            ) from error

    def fetch_weights(self) -> str:
        """Have the weights in `folder`, and return their SHA-256."""
        if self.repository:
            self._download([*_WEIGHTS, _SHARD_INDEX], revision=self.folder.name)
        paths = sorted(path for pattern in _WEIGHTS for path in self.folder.glob(pattern))
        if not paths:
            raise InputError(
                f"{self.name} has no model.safetensors. Weights in .bin and .pth files are "
                "pickles, which can run code, so they are not loaded. Save them with "
                "safe_serialization=True."
            )
        digest = hashlib.sha256()
        for path in paths:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest()

    def _download(self, patterns: list[str], revision: str | None = None) -> Path:
        hub, errors = library("huggingface_hub"), library("huggingface_hub.errors")
        try:
            return Path(
                hub.snapshot_download(
                    self.repository,
                    revision=revision,
                    allow_patterns=patterns,
                    tqdm_class=_BarIfSlow,
                )
            )
        except errors.GatedRepoError as error:
            raise InputError(
                f"{self.name} is gated. Accept its terms on huggingface.co, and set HF_TOKEN."
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise _no_such_model(self.name) from error
        except Exception as error:  # Each version of the client has its own network errors.
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise InputError(
                f"{self.name} is no folder, and it cannot be downloaded from the Hugging Face Hub "
                f"({reason}). Check the name and the network, or name a folder that holds it. "
                f"{_nearest_in_timm(self.name) or ''}"
            ) from error


def _repository(name: str) -> tuple[str, dict[str, Any] | None]:
    """Where the weights are, and timm's config for them if the one there may be another's."""
    if Path(name).is_file():
        raise InputError(f"{name} is a file. Name the folder that holds it and its config.json.")
    repository = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if not name or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(f"There is no folder {name!r}. Name a model's folder, or `owner/model`.")
    if "/" in repository:
        return repository, None
    timm = library("timm")
    if not timm.is_model_pretrained(repository):
        raise _no_such_model(name)
    architecture, defaults = repository.partition(".")[0], timm.get_pretrained_cfg(repository)
    if not defaults.hf_hub_id:
        raise InputError(
            f"timm has the weights of {name} only as a pickle, which is not loaded. Load it with "
            "timm yourself, save it with timm's save_for_hf, and name that folder."
        )
    # A QuickGELU model, for one, borrows the repository of an architecture with GELU.
    is_borrowed = defaults.hf_hub_id != f"timm/{architecture}.{defaults.tag}"
    config = {"architecture": architecture, "pretrained_cfg": defaults.to_dict()}
    return defaults.hf_hub_id, config if is_borrowed else None


def _nearest_in_timm(name: str) -> str | None:
    timm = library("timm")
    places = {each: timm.get_pretrained_cfg(each).hf_hub_id for each in timm.list_pretrained()}
    offers = {each: place if place == f"timm/{each}" else each for each, place in places.items()}
    is_known = name in offers or name in offers.values()
    return None if is_known else nearest(name.removeprefix("timm/"), offers, cutoff=0.8)


def _no_such_model(name: str) -> InputError:
    cure = _nearest_in_timm(name) or (
        "Write it as `owner/model`, such as facebook/dinov2-small. For a private one, set HF_TOKEN."
    )
    return InputError(f"There is no folder {name}, and no such model on the Hub. {cure}")
