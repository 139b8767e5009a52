seed_everything: 0
checkpoint_every_seconds: 120.0
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: lightning_atlas.callbacks.KernelPCA
    init_args:
      solver: auto
      num_components: 3
      compare_top: []
      num_pairs: 20000
      num_held_out_pairs: 10000
      num_landmarks: 512
      features: representation
      max_features: 256
      ridge: null
      cca: null
      name: spectrum
      train_loader: null
      val_loader: null
      test_loader: null
  - class_path: lightning_atlas.callbacks.LinearProbe
    init_args:
      protocols:
      - whitened
      max_epochs: 2
      whitened_max_epochs: null
      eigenfunctions: null
      per_chart: false
      train_loader: null
      val_loader: null
      test_loader: null
      task: classification
      name: null
      at_validation: true
      ignore_label: null
      whitened_ridge: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 4
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: .
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: lightning_atlas.methods.SpIN
  init_args:
    encoder:
      class_path: lightning_atlas.networks.MLP
      init_args:
        in_features: 4
        widths:
        - 4
    num_eigenfunctions: 3
    covariance_momentum: 0.9
    momentum: 0.02
    learning_rate: 0.01
    optimizer: null
    lr_scheduler: null
    input_shape: null
data:
  class_path: lightning_atlas.data.SequenceDataModule
  init_args:
    path: subjects.csv
    label_columns:
    - state
    window: 20ms
    lag: null
    time_column: null
    feature_columns: null
    batch_size: 8
    seed: null
    stride: 1
    split_by: null
    val_fraction: 0.1
    test_fraction: 0.2
    gap: null
    clip: 20.0
    label_tasks: null
    max_probe_windows: 20000
    decimal: null
    time_axis: null
    header_rows: null
    comment: null
    missing_values: null
    group_by: subject
    splits: null
    scale_by: recording
    sampling_rate: 100.0
    negatives_from: recording
    pretrain_on_all: null
    recording_columns: null
    event_span: null
    dataset: null
