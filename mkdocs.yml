site_name: Holdfast
site_description: Small libraries that keep a PyTorch run's state safe

theme:
  name: material
  font: false # Or every page loads its fonts from another host.
  features: [content.code.copy, navigation.sections]

nav:
  - Home: index.md
  - ckptio:
      - ckptio.md
      - resuming.md
      - long-runs.md
      - data.md
      - restoring.md
      - rehearse.md
      - lightning.md
      - transformers.md
      - accelerate.md
      - stores.md
      - distributed.md
      - command.md
  - statecache: statecache.md
  - schedcb: schedcb.md
  - tunecb: tunecb.md
  - depcheck: depcheck.md
  - Reference:
      - folder.md
      - guarantees.md
      - benchmarks.md
      - api.md
  - Project:
      - architecture.md
      - contributing.md

exclude_docs: __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [packages/*/src]
          options:
            allow_inspection: false # The source is read, so the build needs no torch.
            filters: ["!^_", "^_handle$"]
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            separate_signature: true
            show_source: false
