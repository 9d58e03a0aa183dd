site_name: probekit
hooks: [docs/mkdocs_hooks.py]
use_directory_urls: false  # site/index.html opens without a server
theme:
  name: material
  font: false  # no request to a font host
  features: [navigation.sections, content.code.copy]
nav:
  - Home: README.md
  - Start:
      - docs/install.md
      - docs/tutorial.md
      - docs/discover.md
  - Use:
      - docs/commands.md
      - docs/python.md
      - docs/models.md
      - docs/interventions.md
      - docs/sae.md
      - docs/studies.md
  - Extend:
      - docs/plugins.md
      - docs/add-a-model.md
      - docs/add-a-prior.md
      - docs/add-a-target.md
      - docs/add-a-probe.md
      - docs/add-a-baseline.md
  - Look up:
      - docs/reference.md
      - docs/glossary.md
      - activations/README.md
      - probes/README.md
      - docs/method.md
      - docs/encoders.md
      - docs/model-card.md
      - docs/results.md
      - analysis/README.md
      - docs/performance.md
  - Develop:
      - docs/architecture.md
      - docs/development.md
      - CHANGELOG.md
validation:
  links: {anchors: warn, absolute_links: warn}
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_options: {warn_missing_types: false, returns_multiple_items: false}
            filters:  # helpers that are public only between probekit's own packages
              - "!^_"
              - "!^(validate|require)_"
              - "!^(dump_identity|get_identity|find|count_elements|load_batch|resolve_columns)$"
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
