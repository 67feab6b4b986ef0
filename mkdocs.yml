site_name: jaxfqe
site_description: Fitted Q-Evaluation with fast bootstrap confidence intervals, on JAX
hooks: [docs/hooks.py]
watch: [jaxfqe, README.md, CHANGELOG.md, CONTRIBUTING.md]
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/griffe_pytree.py]
            filters: public
            members_order: __all__
            separate_signature: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

nav:
  - Home: README.md
  - Data: [data.md, sources.md, command-line.md, cohort.md]
  - Models: [models.md, model-error.md, features.md, sieve.md, neural.md]
  - Results: [intervals.md, cross-checks.md, plots.md, storage.md]
  - Advanced: [jax.md, simulators.md, sweeps.md, scaling.md, extending.md]
  - Background: [api.md, mathematics.md, papers.md, benchmarks.md]
  - Reference: # docs/hooks.py generates each page from the module that its title names
      - jaxfqe: reference/jaxfqe.md
      - jaxfqe.policies: reference/policies.md
      - jaxfqe.features: reference/features.md
      - jaxfqe.envs: reference/envs.md
      - jaxfqe.io: reference/io.md
      - jaxfqe.plots: reference/plots.md
      - jaxfqe.bounds: reference/bounds.md
      - jaxfqe.theory: reference/theory.md
      - jaxfqe.models: reference/models.md
      - jaxfqe.arrays: reference/arrays.md
  - Project: [CHANGELOG.md, CONTRIBUTING.md]
