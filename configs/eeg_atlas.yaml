# eeg.yaml's encoder and data, under SimCLR-UA with a chart for each of 12 subjects.
# Add --data.path FOLDER. See docs/guides/eeg.md.
seed_everything: 0
model:
  class_path: lightning_atlas.methods.SimCLRUA
  init_args:
    encoder:
      class_path: lightning_atlas.networks.FilterBank
    num_charts: 12
    chart_dim: 32
    temperature: 0.1
    learning_rate: 0.0005
    lr_scheduler:
      class_path: torch.optim.lr_scheduler.CosineAnnealingLR
      init_args:
        T_max: ${trainer.max_steps}
data:
  class_path: lightning_atlas.data.SequenceDataModule
  init_args:
    window: 1s
    batch_size: 64
    group_by: folder
    scale_by: recording
    negatives_from: recording
trainer:
  max_steps: 1500
  val_check_interval: ${trainer.max_steps}
  check_val_every_n_epoch: null
  limit_val_batches: 32
  limit_test_batches: 32
  callbacks:
    - class_path: lightning_atlas.callbacks.BestWeights
    - class_path: lightning_atlas.callbacks.AtlasMonitor
