site_name: treemod
site_description: Models for JAX as immutable pytrees.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [wide.css]
markdown_extensions:
  - pymdownx.highlight: { pygments_lang_class: true }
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
  - Manual:
      - A first model: index.md
      - modules.md
      - state.md
      - training.md
      - summaries.md
      - editing.md
      - layers.md
      - decoding.md
      - stacks.md
      - devices.md
      - checkpoints.md
      - porting.md
      - limits.md
  - Look-up:
      - reference.md
      - benchmarks.md
      - changelog.md
      - architecture.md
