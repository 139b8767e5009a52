"""Small architectures with random weights, saved as their libraries save them."""

import pytest
import torch

timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")
save_for_hf = pytest.importorskip("timm.models._hub").save_for_hf

ATTENTION = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT = ATTENTION | {"intermediate_size": 32, "image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
TEXT = ATTENTION | {"intermediate_size": 8, "vocab_size": 8}
TEXT |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
SQUARE = {"size": {"height": 32, "width": 32}}
CROP = {"size": {"shortest_edge": 39}, "crop_size": {"height": 32, "width": 32}}
CROP_PCT = {"size": {"shortest_edge": 32}, "crop_pct": 0.82, "resample": 3}  # Bicubic.
TOWERS = {"vision_config": VIT, "text_config": TEXT}


def class_token(base):
    return lambda model, x: getattr(model, base)(x).last_hidden_state[:, 0]


def pooled(base):
    return lambda model, x: getattr(model, base)(x).pooler_output.flatten(1)


# The model and its settings, the processor and its settings, and how to get the features.
IN_TRANSFORMERS = {
    "vit": ("ViTForImageClassification", VIT, "ViT", SQUARE, class_token("vit")),
    "dinov2": ("Dinov2ForImageClassification", VIT, "Bit", CROP, pooled("dinov2")),
    "resnet": ("ResNetForImageClassification", STAGES, "ConvNext", CROP_PCT, pooled("resnet")),
    "convnext": (
        "ConvNextForImageClassification",
        STAGES | {"num_stages": 2},
        "ConvNext",
        CROP_PCT,
        pooled("convnext"),
    ),
    "clip": ("CLIPModel", TOWERS, "CLIP", CROP, pooled("vision_model")),
    "siglip": ("SiglipModel", TOWERS, "Siglip", SQUARE, pooled("vision_model")),
}
IN_TIMM = {
    "timm_resnet": ("resnet10t", {"channels": (8, 8, 8, 16), "stem_width": 8}, "center"),
    "timm_dinov2": (
        "vit_small_patch14_dinov2",
        {"embed_dim": 16, "depth": 1, "num_heads": 2, "patch_size": 8, "img_size": 32},
        "center",
    ),
    "timm_convnext": ("convnext_atto", {"dims": (8, 8, 8, 16), "depths": (1, 1, 1, 1)}, "squash"),
}


def disturbed(model):
    """No weight keeps its initial value, so a test notices any that is not loaded."""
    with torch.no_grad():
        for name, value in model.state_dict().items():
            if value.is_floating_point():
                value.add_(0.1 * (torch.rand_like if "var" in name else torch.randn_like)(value))
    return model.eval()


def save(kind, folder):
    """Returns the library's own way from a Pillow image to `[1, features]`."""
    if kind in IN_TIMM:
        architecture, arguments, mode = IN_TIMM[kind]
        data = {"input_size": (3, 32, 32), "crop_pct": 0.82, "crop_mode": mode}
        model = timm.create_model(architecture, pretrained_cfg_overlay=data, **arguments)
        save_for_hf(disturbed(model), folder, model_args=arguments, safe_serialization=True)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        model.reset_classifier(0)
        return lambda image: model(transform(image)[None])
    name, settings, processor_name, steps, features = IN_TRANSFORMERS[kind]
    model_class = getattr(transformers, name)
    model = disturbed(model_class(model_class.config_class(**settings)))
    processor = getattr(transformers, f"{processor_name}ImageProcessor")(**steps)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return lambda image: features(model, processor(image, return_tensors="pt").pixel_values)
