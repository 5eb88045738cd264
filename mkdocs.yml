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
  - concepts.md
  - results.md
  - speed.md
  - Tutorials: [tutorials/labels.md, tutorials/chat.md, tutorials/paper.md]
  - How to:
      - how-to/gate.md
      - how-to/correct.md
      - how-to/change-labels.md
      - how-to/erase.md
      - how-to/tables.md
      - how-to/own-trainer.md
      - how-to/clients.md
      - how-to/deploy.md
      - how-to/gpu.md
  - Guides: [learner.md, labels.md, chat.md, data.md, privacy.md, models.md, export.md, serve.md]
  - Research: [sparta.md, cp-rank.md, reproduce.md, streams.md, compare.md, report.md, analyze.md, general-ability.md]
  - Development: [extending.md, architecture.md]
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/json.md
      - reference/options.md
      - reference/learning.md
      - reference/files.md
      - reference/chats.md
      - reference/server.md
      - reference/hardware.md
      - reference/methods.md
      - reference/baselines.md
      - reference/benchmarks.md
      - reference/analyses.md
      - reference/format.md
