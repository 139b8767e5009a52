# SimCLR on your own images, with a small network: --data.path FOLDER is enough.
# For finer detail, add --data.image_size 64 --model.backbone resnet18, and use a GPU.
seed_everything: 0
model:
  class_path: lightning_atlas.methods.SimCLR
  init_args:
    backbone: small
    learning_rate: 0.002
    lr_scheduler:
      class_path: torch.optim.lr_scheduler.CosineAnnealingLR
      init_args:
        T_max: ${trainer.max_steps}
data:
  class_path: lightning_atlas.data.ImageFolderDataModule
  init_args:
    batch_size: 64
    min_crop_area: 0.2
    max_probe_images: 5000
trainer:
  max_steps: 1000
  # Validate once, at the last step. A number here validates every so many steps.
  val_check_interval: ${trainer.max_steps}
  check_val_every_n_epoch: null
  limit_val_batches: 8
  limit_test_batches: 8
  callbacks:
    - class_path: lightning_atlas.callbacks.BestWeights
    - class_path: lightning_atlas.callbacks.LinearProbe
      init_args:
        max_epochs: 20
        whitened_max_epochs: 10
    - class_path: lightning_atlas.callbacks.FeatureMonitor
    - class_path: lightning_atlas.callbacks.KernelPCA
      init_args:
        solver: rayleigh_ritz
        num_components: 8
        max_features: 64
        num_pairs: 4000
        num_held_out_pairs: 1000
    - class_path: lightning_atlas.callbacks.Discrepancy
