site_name: bayes-avu
site_description: Bayesian neural networks on Pyro that know when they are wrong
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Tutorials:
      - A Bayesian ResNet in Pyro: index.md
      - Segmentation: segmentation.md
      - Several labels: several-labels.md
      - Regression: regression.md
      - Text: text.md
      - Your own photos: photos.md
  - Guides:
      - Your own model, prior and guide: own-model.md
      - ArviZ and plots: arviz.md
      - Labelling a folder: review.md
      - Deciding and serving: serving.md
      - Deferral and audits: deferral.md
      - Staying safe under shift: safety.md
      - Evaluating: evaluating.md
      - Training runs: runs.md
      - Gotchas: gotchas.md
  - Method and guarantees:
      - The method: method.md
      - What is guaranteed: guarantees.md
      - The CIFAR-10 study: study.md
      - Speed and memory: performance.md
  - Reference:
      - Commands: commands.md
      - Python: api.md
      - Recipes: recipes.md
      - Images and tables: images.md
      - Backbones: backbones.md
      - The ONNX graph: onnx.md
      - File formats and limits: formats.md
      - Glossary: glossary.md
      - Architecture and development: architecture.md
markdown_extensions:
  - tables
  - mkdocs-click
  - pymdownx.superfences
hooks: [docs/reference.py]
exclude_docs: |
  reference.py
  __pycache__
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            docstring_section_style: list
            filters: ["!^_"]
validation:
  anchors: warn
  omitted_files: warn
