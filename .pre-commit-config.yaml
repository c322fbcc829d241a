# The hooks use the project's own pinned tools: `.venv/bin/pre-commit install`.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy, import-linter, generated files
        entry: make lint
        language: system
        pass_filenames: false
