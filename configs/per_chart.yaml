# Over a recipe with an atlas: one probe for all charts, beside a linear map for each chart.
# These measurements take the place of the recipe's own.
trainer:
  callbacks:
    - class_path: lightning_atlas.callbacks.LinearProbe
      init_args:
        max_epochs: 12
        whitened_max_epochs: 4
    - class_path: lightning_atlas.callbacks.LinearProbe
      init_args:
        max_epochs: 12
        whitened_max_epochs: 4
        per_chart: true
        name: per_chart
    - class_path: lightning_atlas.callbacks.AtlasMonitor
