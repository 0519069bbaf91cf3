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
  - datasets.md
  - configuration.md
  - transforms.md
  - pipelines.md
  - own-data.md
  - video.md
  - statistics.md
  - evaluation.md
  - distributed.md
  - remote.md
  - columns.md
  - performance.md
  - migration.md
  - format.md
  - design.md
  - contributing.md
  - api.md
