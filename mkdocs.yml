site_name: treemod
site_description: Models for JAX as immutable pytrees.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/constructors.py]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
exclude_docs: "*.py"
validation:
  anchors: warn
  omitted_files: warn
nav:
  - A first model: index.md
  - Models:
      - modules.md
      - init.md
      - state.md
      - editing.md
      - layers.md
      - decoding.md
      - transforms.md
      - foreign.md
      - training.md
      - recipes.md
      - summaries.md
      - inside.md
      - planning.md
      - checkpoints.md
      - porting.md
  - Placement:
      - devices.md
      - precision.md
      - sharding.md
      - testing.md
  - Look-up:
      - migrating.md
      - reference.md
      - benchmarks.md
      - limits.md
      - changelog.md
      - architecture.md
