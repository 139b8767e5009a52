# The paper's budget for simclr.yaml, msimclr.yaml or simclr_ua.yaml: ResNet-50 for 1,000 epochs.
# The heads are the methods' defaults, 512 features or 8 charts of 512. It needs a GPU.
model:
  init_args:
    backbone: resnet50
    learning_rate: 0.0001
    lr_scheduler: null
data:
  init_args:
    batch_size: 128
    min_crop_area: 0.08
    max_probe_images: null
trainer:
  max_epochs: 1000
  max_steps: -1
  val_check_interval: 1.0
  check_val_every_n_epoch: 100
  limit_val_batches: 1.0
  limit_test_batches: 1.0
  callbacks:
    # The probe of MSimCLR's code: Adam at 1e-3, batches of 128, for as many epochs as training.
    - class_path: lightning_atlas.callbacks.LinearProbe
      init_args:
        protocols: [msimclr, whitened]
        max_epochs: 1000
        per_chart: null  # A map for each chart for MSimCLR, and one map for the others.
        at_validation: false
    - class_path: lightning_atlas.callbacks.FeatureMonitor
    - class_path: lightning_atlas.callbacks.AtlasMonitor
    - class_path: lightning_atlas.callbacks.KernelPCA
      init_args:
        solver: rayleigh_ritz
        num_components: 33
        max_features: 128
        num_pairs: 40000
        num_held_out_pairs: 5000
    - class_path: lightning_atlas.callbacks.Discrepancy
