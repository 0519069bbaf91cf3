site_name: ocl_data
theme:
  name: material
  font: false
  features: [content.code.copy]
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            docstring_options: {warnings: false}
nav:
  - index.md
  - walkthrough.md
  - Data:
      - datasets.md
      - own-data.md
      - video.md
      - episodes.md
      - statistics.md
      - columns.md
      - remote.md
  - Loading:
      - configuration.md
      - transforms.md
      - pipelines.md
      - precompute.md
      - features.md
      - distributed.md
      - performance.md
  - Scores:
      - evaluation.md
      - protocols.md
  - Reference:
      - api.md
      - format.md
      - migration.md
      - design.md
      - contributing.md
