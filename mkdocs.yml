site_name: kvfold
site_description: A KV cache engine for Hugging Face models
site_dir: build/site
use_directory_urls: false # so that the built pages work without a server

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - quickstart.md
  - install.md
  - concepts.md
  - Guides:
      - guides/choose.md
      - guides/weights.md
      - guides/library.md
      - guides/documents.md
      - guides/serve.md
      - guides/agents.md
      - guides/replicas.md
      - guides/batch.md
      - guides/gpu.md
      - guides/plugins.md
  - Reference:
      - reference/python.md
      - reference/cli.md
      - reference/recipes.md
      - reference/http.md
      - reference/models.md
      - reference/store.md
      - reference/files.md
      - reference/formats.md
  - benchmarks.md
  - architecture.md
  - Research:
      - research/methods.md
      - research/scheduling.md
      - research/measurements.md
