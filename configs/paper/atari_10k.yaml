# The paper's data, over any Atari recipe, for 10,000 of its 125,000 steps at most.
# The benchmark's whole probe is fitted once, at the end.
use_paper_model: true
data:
  init_args:
    pretrain_steps: 100000
    probe_steps: 50000
trainer:
  max_steps: 10000
  val_check_interval: 2500
  callbacks:
    - class_path: lightning_atlas.callbacks.LinearProbe
      init_args:
        at_validation: false
    - class_path: lightning_atlas.callbacks.AtlasMonitor
