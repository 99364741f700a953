site_name: Holdfast
site_description: Small libraries that keep a PyTorch run's state safe

theme:
  name: material
  font: false # Or every page loads its fonts from another host.
  features: [content.code.copy, navigation.sections]

extra_css: [site.css]

nav:
  - Home: index.md
  - Install: installing.md
  - Tutorial: tutorial.md
  - How-to:
      - how-to/preemption.md
      - how-to/many-gpus.md
      - how-to/mid-epoch.md
      - how-to/stream.md
      - how-to/lora.md
      - how-to/reinforcement-learning.md
      - how-to/trainer.md
      - how-to/lightning.md
      - how-to/accelerate.md
      - how-to/mirror.md
      - how-to/evaluator.md
      - how-to/bring.md
      - how-to/publish.md
      - how-to/averaging.md
      - how-to/cooldown.md
      - how-to/loss-spikes.md
      - how-to/sweep.md
      - how-to/optional-dependencies.md
  - Reference:
      - ckptio:
          - reference/files.md
          - reference/manager.md
          - reference/long-runs.md
          - reference/restoring.md
          - reference/resume-check.md
          - reference/load-into.md
          - reference/loader.md
          - reference/lightning.md
          - reference/trainer.md
          - reference/stores.md
          - reference/distributed.md
          - reference/command.md
          - reference/rehearse.md
          - reference/folder.md
      - reference/statecache.md
      - reference/schedcb.md
      - reference/tunecb.md
      - reference/depcheck.md
      - reference/moving.md
      - API:
          - reference/api/ckptio.md
          - reference/api/statecache.md
          - reference/api/schedcb.md
          - reference/api/tunecb.md
          - reference/api/depcheck.md
  - Explanation:
      - explanation/guarantees.md
      - explanation/benchmarks.md
      - explanation/architecture.md
      - explanation/internals.md
  - Contributing: contributing.md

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
