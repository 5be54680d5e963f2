site_name: bayes-avu
site_description: Bayesian image classifiers on Pyro that know when they are wrong
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Getting started: index.md
  - Your own photos: photos.md
  - Deciding and serving: serving.md
  - Deferral and audits: deferral.md
  - Staying safe under shift: safety.md
  - Evaluating: shift.md
  - Data, methods and runs: own-images.md
  - Your own Pyro model: own-model.md
  - ArviZ and plots: arviz.md
  - The method: method.md
  - Recipes: recipes.md
  - The CIFAR-10 study: study.md
  - Speed and memory: performance.md
  - Gotchas: gotchas.md
  - File formats and limits: formats.md
  - API reference: api.md
  - Architecture and development: architecture.md
markdown_extensions:
  - tables
  - pymdownx.superfences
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
