# The optimal-basis paper's toy task: which heads and losses recover the true spectrum.
seeds: [0, 1, 2]
grids:
  - recipes:
      - regions_spectral.yaml
      - regions_nt_logistic.yaml
      - regions_nt_xent_logistic.yaml
      - regions_neural_ef.yaml
      - regions_spin.yaml
      - regions_vicreg.yaml
  # The three constraints that spoil kernel PCA: a fixed norm, no bias, and too few outputs.
  - recipes: [regions_fixed_norm.yaml, regions_no_bias.yaml]
  - recipes: [regions_spectral.yaml]
    overrides:
      model.embedding_dim: 8
  - recipes: [regions_spectral.yaml]
    overrides:
      model.embedding_dim: 4
      trainer.callbacks.KernelPCA.num_components: 4 # Four outputs have no more functions.
