"""The vision models of Hugging Face's transformers, and the vision towers of CLIP-like ones."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from lightning_atlas.errors import InputError
from lightning_atlas.networks.initialisation import keep_variance
from lightning_atlas.networks.pretrained.files import ModelFiles, library
from lightning_atlas.networks.pretrained.preprocessing import Preprocessing

# Labels, and the entries that could bring in code or other files.
_DROPPED = ("_", "id2label", "label2id", "auto_map", "attn_implementation", "transformers_")
_CONVNEXT_STRETCHES_FROM = 384


def read_config(files: ModelFiles) -> dict[str, Any]:
    transformers, given = library("transformers"), files.config()
    if (kind := given.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{files.name} has the model_type {kind!r}, which this version of transformers lacks, "
            "and code that comes with a model is never run. Upgrade transformers, or name another."
        )
    config = transformers.AutoConfig.for_model(**_harmless(given))
    config = getattr(config, "vision_config", config)
    model = transformers.MODEL_MAPPING.get(type(config), None)
    if getattr(model, "main_input_name", None) != "pixel_values" or config.is_encoder_decoder:
        raise InputError(
            f"{files.name} is a {kind} model, which is no image encoder. Name a vision model, "
            "such as facebook/dinov2-small."
        )
    if hasattr(config, "mask_ratio"):  # A masked autoencoder would drop patches at random.
        config.mask_ratio = 0.0
    return _harmless(json.loads(config.to_json_string(use_diff=False)))


def _harmless(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not key.startswith(_DROPPED)}


def read_preprocessing(files: ModelFiles) -> tuple[Preprocessing, Callable[..., Tensor]]:
    """Ours, and the model's own image processor."""
    if not any(files.folder.glob("*processor_config.json")):
        raise InputError(
            f"{files.name} has no preprocessor_config.json, so its preprocessing is unknown. "
            "Call save_pretrained on its image processor too."
        )
    with _quietly():
        loader = library("transformers").AutoImageProcessor
        processor = loader.from_pretrained(files.folder, trust_remote_code=False)
    found = processor.to_dict()
    resize = _sides(found["size"])
    crop = _sides(found["crop_size"]) if found.get("do_center_crop") else resize
    if found.get("crop_pct") and len(resize) == 1:
        stretches = resize[0] >= _CONVNEXT_STRETCHES_FROM
        resize = resize * 2 if stretches else [int(resize[0] / found["crop_pct"])]
    mean, std = (found["image_mean"], found["image_std"]) if found["do_normalize"] else (0, 1)
    channels = np.size(found.get("image_mean")) if np.ndim(found.get("image_mean")) else 3
    ours = Preprocessing(
        resize=resize,
        crop=(crop * 2)[:2],
        interpolation="bilinear" if found["resample"] == Image.Resampling.BILINEAR else "bicubic",
        mean=np.broadcast_to(mean, channels).tolist(),
        std=np.broadcast_to(std, channels).tolist(),
        rounds_margin=False,
    )
    return ours, lambda image: processor(image, return_tensors="pt").pixel_values[0]


def _sides(size: dict[str, int]) -> list[int]:
    return [size["shortest_edge"]] if size.get("shortest_edge") else [size["height"], size["width"]]


def build(config: dict[str, Any], image_size: int | None, folder: Path | None) -> Any:
    """With the weights in `folder`, which must hold all that are used, or else with random ones."""
    transformers = library("transformers")
    settings, missing = transformers.AutoConfig.for_model(**_harmless(config)), []
    with _quietly():
        if folder is None:
            network = transformers.AutoModel.from_config(settings, trust_remote_code=False)
            keep_variance(network)
        else:
            network, outcome = transformers.AutoModel.from_pretrained(
                folder,
                config=settings,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
            missing = outcome["missing_keys"]
    # ViT's pooler is a linear layer that most checkpoints lack, and it would be left random.
    if hasattr(getattr(network, "pooler", None), "dense"):
        network.pooler = None
    used = {name for name in network.state_dict() if not name.endswith("mask_token")}
    if lacking := sorted(used.intersection(missing)):
        raise ValueError(f"{len(lacking)} weights are missing, such as {lacking[0]}")
    return network.float()


def features(network: Any, pixels: Tensor, is_resized: bool) -> Tensor:
    """The model's own pooling, or else its class token, or else the mean over positions."""
    must_ask = is_resized and "interpolate_pos_encoding" in signature(network.forward).parameters
    outputs = network(pixels, interpolate_pos_encoding=True) if must_ask else network(pixels)
    if getattr(outputs, "pooler_output", None) is not None:
        return outputs.pooler_output.flatten(1)
    states = outputs.last_hidden_state
    if states.ndim == 4:
        return states.mean(dim=(2, 3))
    has_class_token = hasattr(getattr(network, "embeddings", None), "cls_token")
    return states[:, 0] if has_class_token else states.mean(dim=1)


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers would report the classifier that we drop, and the pooler that we never use."""
    logging = library("transformers").logging
    with ExitStack() as restore:
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            restore.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
