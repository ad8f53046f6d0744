site_name: Sparseloom
site_dir: build/manual
use_directory_urls: false  # So that the pages open from a disk.
theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from another site.
hooks:
  - scripts/reference.py
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - Guides:
      - data.md
      - columns.md
      - features.md
      - models.md
      - training.md
      - tuning.md
      - explaining.md
      - retrieval.md
      - daily.md
      - production.md
      - checkpoints.md
      - serving.md
      - clusters.md
      - engines.md
      - notebooks.md
      - sklearn.md
      - store.md
      - pytorch.md
      - tensornet.md
      - troubleshooting.md
  - Reference:
      - flags.md
      - python.md
      - formats.md
      - format.md
      - glossary.md
      - api.md
  - Design:
      - architecture.md
      - reproducibility.md
      - performance.md
