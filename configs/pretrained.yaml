# Scores a frozen timm or Hugging Face model on your own images, with no training:
#   lightning-atlas test --config pretrained.yaml --model.name NAME --data.path FOLDER
# data.image_size is left out, so that it follows the model and the files.
seed_everything: 0
model:
  class_path: lightning_atlas.methods.Pretrained
  init_args:
    name: timm/resnet18.a1_in1k
data:
  class_path: lightning_atlas.data.ImageFolderDataModule
  init_args:
    batch_size: 2 # There is no loss, so only the callbacks read images.
    min_crop_area: 0.2
    max_probe_images: 2000
trainer:
  max_steps: -1
  limit_val_batches: 1
  limit_test_batches: 1
  callbacks:
    - class_path: lightning_atlas.callbacks.LinearProbe
      init_args:
        whitened_ridge: 10 # There are few images for so many features.
    - class_path: lightning_atlas.callbacks.FeatureMonitor
    - class_path: lightning_atlas.callbacks.Discrepancy
    - class_path: lightning_atlas.callbacks.KernelPCA
      init_args:
        solver: rayleigh_ritz
        num_components: 65
        max_features: 128
        num_pairs: 1500
        num_held_out_pairs: 600
