"""timm's models. Their features are what their classifier reads."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_atlas.errors import InputError
from lightning_atlas.networks.pretrained.files import ModelFiles, library
from lightning_atlas.networks.pretrained.preprocessing import Preprocessing

# The other entries are labels, or tell timm to load weights from elsewhere.
_KEPT = ("input_size", "fixed_input_size", "num_classes", "first_conv", "classifier")


def read_config(files: ModelFiles) -> dict[str, Any]:
    config = files.config()
    if not library("timm").is_model(config["architecture"]):
        raise InputError(
            f"{files.name} is a {config['architecture']}, which this version of timm lacks. "
            "Run: pip install --upgrade timm"
        )
    defaults = config.get("pretrained_cfg", {}) | config
    return {
        "architecture": config["architecture"],
        "model_args": config.get("model_args") or {},
        "pretrained_cfg": {key: defaults[key] for key in _KEPT if key in defaults},
    }


def read_preprocessing(files: ModelFiles) -> tuple[Preprocessing, Callable[..., Tensor]]:
    """Ours, and timm's own pipeline."""
    data, config = library("timm.data"), files.config()
    found = data.resolve_data_config(pretrained_cfg=config.get("pretrained_cfg", config))
    crop = list(found["input_size"][1:])
    resize = [int(side / found["crop_pct"]) for side in crop]
    ours = Preprocessing(
        resize=resize if found["crop_mode"] == "squash" else resize[:1],
        crop=crop,
        interpolation="bilinear" if found["interpolation"] == "bilinear" else "bicubic",
        mean=list(found["mean"]),
        std=list(found["std"]),
        rounds_margin=True,
    )
    return ours, data.create_transform(**found)


def build(config: dict[str, Any], image_size: int | None, folder: Path | None) -> Any:
    """With the weights in `folder`, all of which must fit, or else with random ones."""
    arguments, defaults = dict(config["model_args"]), dict(config["pretrained_cfg"])
    if image_size and defaults.get("fixed_input_size"):
        arguments["img_size"] = image_size  # timm resamples the position embedding.
    if folder:
        defaults["file"] = str(folder / "model.safetensors")
    return library("timm").create_model(
        config["architecture"],
        pretrained=folder is not None,
        pretrained_cfg=defaults,
        # Named here so that `model_args` cannot bring in other files.
        pretrained_cfg_overlay=None,
        checkpoint_path=None,
        **arguments,
    )


def features(network: Any, pixels: Tensor, is_resized: bool) -> Tensor:
    return network.forward_head(network.forward_features(pixels), pre_logits=True)
