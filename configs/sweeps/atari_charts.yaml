# Charts that specialise against the published atlas. Venture has rooms, and the others one screen.
# The charts are narrow, because a probe for each chart reads all of them.
recipes: [dim_ua.yaml]
overlays: [per_chart.yaml]
games: [Pong, Boxing, Venture]
seeds: [0]
overrides:
  model.chart_dim: 256
  model.specialise: [false, true]
