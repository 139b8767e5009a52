# DIM-UA's second ablation, as in the authors' code: the weighted sum, the spread term, and
# MSimCLR's MMD to the uniform prior.
# Inputs, schedule, data and measurements are those of dim_ua.yaml.
seed_everything: 0
model:
  class_path: lightning_atlas.methods.DIMUA
  init_args:
    num_charts: 4
    chart_dim: 1024
    dilated_targets: false
    uniform_prior_weight: 1.0
    foreground: true
    learning_rate: 0.001
    lr_scheduler:
      class_path: lightning_atlas.schedules.WarmupCosine
      init_args:
        T_max: ${trainer.max_steps}
# The overlays under paper/ put these back.
paper_model:
  chart_dim: 4096
  foreground: false
  learning_rate: 0.0003
  lr_scheduler: null
data:
  class_path: lightning_atlas.data.AtariARIDataModule
  init_args:
    game: Pong
    batch_size: 64
    pretrain_steps: 30000
    probe_steps: 50000
trainer:
  max_steps: 1200
  # Validate once, at the last step. A number here validates every so many steps.
  val_check_interval: ${trainer.max_steps}
  check_val_every_n_epoch: null
  limit_val_batches: 16
  limit_test_batches: 16
  callbacks:
    - class_path: lightning_atlas.callbacks.LinearProbe
      init_args:
        whitened_max_epochs: 4
    - class_path: lightning_atlas.callbacks.AtlasMonitor
    - class_path: lightning_atlas.callbacks.KernelPCA
      init_args:
        num_components: 32
        num_pairs: 16000
        num_held_out_pairs: 4000
    - class_path: lightning_atlas.callbacks.Discrepancy
