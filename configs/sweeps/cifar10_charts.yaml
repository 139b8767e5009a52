# Charts that specialise against the published atlas, on CIFAR-10.
recipes: [simclr_ua.yaml]
overlays: [per_chart.yaml]
seeds: [0]
overrides:
  model.specialise: [false, true]
  trainer.callbacks.label: class # For the last callback, AtlasMonitor.
