site_name: jaxdata
site_description: Feed data and weights from the PyTorch world to JAX
hooks: [scripts/site/hooks.py]
watch: [README.md, scripts/examples, src, tpu]
extra_css: [style.css]
not_in_nav: |
  examples/*
  licence.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  icon: {logo: material/swap-horizontal-bold}
  features: [navigation.tabs, navigation.sections, navigation.indexes, navigation.footer, content.code.copy, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Light}

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [scripts/site/docstrings.py]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false, returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            inherited_members: true
            line_length: 80
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: false
            show_source: false
            show_symbol_type_heading: true

nav:
  - Start:
      - index.md
      - from-pytorch.md
  - Tutorials:
      - tutorials/index.md
      - tutorials/pretraining.md
      - tutorials/fine-tuning.md
      - tutorials/images.md
      - tutorials/porting.md
      - tutorials/continuing.md
      - tutorials/zoo.md
      - tutorials/dynamics.md
  - Data:
      - Any data set: [loading.md, data-sets.md]
      - Language models: [tokens.md, packing.md, tokenizing.md, chats.md, megatron.md]
      - At scale: [buckets.md, hosts.md, tpu.md]
  - Models: [checkpoints.md, proving.md, continuing.md, exporting.md, checkpoint-formats.md, decoder.md]
  - Research: [weights.md, symmetries.md, calibration.md, dynamics.md, pythia.md]
  - API:
      - api/index.md
      - jaxdata: api/jaxdata.md
      - tokens: api/tokens.md
      - checkpoints: api/checkpoints.md
      - models: api/models.md
      - weights: api/weights.md
      - calibration: api/calibration.md
      - pythia: api/pythia.md
      - Commands: api/commands.md
  - About: [commands.md, performance.md, limits.md, ports.md, architecture.md]
