site_name: distsess
site_dir: build/site
use_directory_urls: false  # so that the pages also open from the disk
strict: true
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/site_pages.py]
watch: [README.md, distsess]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /source/

theme:
  name: readthedocs
  highlightjs: false  # the site fetches nothing from elsewhere
  navigation_depth: 3
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true, pygments_style: default}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_symbol_type_heading: true
            show_source: false
            show_bases: false
            show_labels: false
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}

nav:
  - Home: index.md
  - Start:
      - Tutorial: tutorial.md
      - Chat tutorial: tutorial-chat.md
      - Coming from: coming-from.md
      - glossary.md
      - limits.md
  - Training:
      - your-own-task.md
      - streams.md
      - validation.md
      - large-models.md
      - reliability.md
  - Built-in tasks:
      - fine-tuning.md
      - language-models.md
      - corpora.md
      - tables.md
      - data.md
  - Clusters:
      - ray.md
      - torchrun-and-slurm.md
      - kubernetes.md
  - Watching:
      - tracking.md
      - time.md
      - performance.md
  - Reference:
      - api.md
      - configuration.md
      - format.md
      - changelog.md
  - Development:
      - architecture.md
      - contributing.md
