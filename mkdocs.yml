site_name: everlearn
site_description: Teach a language model new tasks without forgetting the old ones.
use_directory_urls: false
theme:
  font: false  # so that the site asks no other host for anything
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [site.css]
markdown_extensions:
  - tables
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences
nav:
  - Home: index.md
  - Results: results.md
  - Tutorials: [tutorials/labels.md, tutorials/chat.md, tutorials/paper.md]
  - How to:
      - how-to/choose.md
      - how-to/gate.md
      - how-to/correct.md
      - how-to/change-labels.md
      - how-to/erase.md
      - how-to/tables.md
      - how-to/own-trainer.md
      - how-to/clients.md
      - how-to/deploy.md
      - how-to/gpu.md
  - Learners: [learner.md, labels.md, chat.md, data.md, privacy.md, models.md, export.md, serve.md, scale.md]
  - Research: [methods.md, baselines.md, streams.md, reproduce.md, compare.md, report.md, analyze.md, general-ability.md]
  - Reference: [reference/commands.md, reference/json.md, reference/options.md, reference/python.md]
  - Inside: [extending.md, architecture.md, format.md]
