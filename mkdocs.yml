site_name: lightning-atlas
site_description: Lightning modules that learn representations from positive pairs
site_dir: build/site
use_directory_urls: false # The built site can be read from disk, without a server.

theme:
  name: readthedocs
  highlightjs: false # It would be loaded from the network.

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            filters: public
            members_order: source
            merge_init_into_class: true
            show_bases: false # Base classes and source files are not part of the public interface.
            show_if_no_docstring: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Guides:
      - guides/reproduce-the-papers.md
      - guides/use-your-own-data.md
      - guides/tutorial-ecg.md
      - guides/eeg.md
      - guides/spikes.md
      - guides/observation-wrapper.md
      - guides/write-a-datamodule.md
      - guides/evaluate-your-own-model.md
      - guides/gpus-and-clusters.md
  - results.md
  - Reference:
      - reference/recipes.md
      - reference/sweeps.md
      - reference/reports.md
      - reference/wandb.md
      - reference/guarantees.md
      - reference/limits.md
      - reference/methods.md
      - reference/kernel-methods.md
      - reference/edge-prediction.md
      - reference/charts.md
      - reference/signal-encoders.md
      - reference/pretrained.md
      - reference/atari.md
      - reference/images.md
      - reference/recordings.md
      - reference/recording-formats.md
      - reference/trajectories.md
      - reference/probes.md
      - reference/spectrum.md
      - reference/shift.md
      - reference/fast-path.md
      - reference/scale.md
      - reference/reuse.md
      - reference/estimator.md
      - reference/architecture.md
  - API:
      - api/index.md
      - api/methods.md
      - api/data.md
      - api/callbacks.md
      - api/losses.md
      - api/networks.md
      - api/spectral.md
      - api/estimators.md
      - api/gpu.md
      - api/extending.md
