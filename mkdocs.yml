site_name: snn_trainer
site_description: Train spiking neural networks on trials with per-trial windows, on BrainPy and JAX
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: "*.py"
hooks: [docs/hooks.py]
markdown_extensions: [pymdownx.superfences, tables]

validation:
  omitted_files: warn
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
            docstring_options: {warnings: false}
            extensions: ["docs/hooks.py:FenceExamples"]
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

# index.md, contributing.md, changelog.md, recordings.md and the reference are made by docs/hooks.py.
nav:
  - index.md
  - tutorial.md
  - tutorial-state.md
  - tutorial-decoding.md
  - tutorial-snntorch.md
  - Networks:
      - networks.md
      - sparse.md
      - plasticity.md
      - simulating.md
      - own-networks.md
      - conformance.md
  - Training:
      - training.md
      - mistakes.md
      - runs.md
      - eprop.md
      - scaling.md
      - gpu.md
  - Data:
      - data.md
      - Losses: losses.md
      - convert.md
      - tasks.md
      - recordings.md
  - Analysis:
      - shell.md
      - perturbing.md
      - studies.md
      - plots.md
  - Other tools:
      - nir.md
      - hardware.md
      - migrating.md
  - Figures:
      - results.md
      - speed.md
  - Development:
      - design.md
      - contributing.md
      - changelog.md
