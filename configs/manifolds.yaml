# Charts that specialise, on four bent spheres of dimensions 1, 2, 3 and 5.
# Add --model.specialise false for the published atlas.
seed_everything: 0
model:
  class_path: lightning_atlas.methods.SimCLRUA
  init_args:
    num_charts: 4
    chart_dim: 11
    specialise: true
    learning_rate: 0.005
    lr_scheduler:
      class_path: torch.optim.lr_scheduler.CosineAnnealingLR
      init_args:
        T_max: ${trainer.max_steps}
data:
  class_path: lightning_atlas.data.ManifoldsDataModule
  init_args:
    dimensions: [1, 2, 3, 5]
    batch_size: 128
trainer:
  max_steps: 1000
  # Validate once, at the last step. A number here validates every so many steps.
  val_check_interval: ${trainer.max_steps}
  check_val_every_n_epoch: null
  callbacks:
    - class_path: lightning_atlas.callbacks.AtlasMonitor
      init_args:
        label: piece
    - class_path: lightning_atlas.callbacks.LinearProbe
      init_args:
        protocols: [whitened]
        max_epochs: 30
    - class_path: lightning_atlas.callbacks.LinearProbe
      init_args:
        protocols: [whitened]
        max_epochs: 30
        per_chart: true
        name: per_chart
