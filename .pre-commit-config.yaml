# The hooks run the tools of the active environment (`pip install -e ".[dev]"`), as CI does.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: unsupported
        types_or: [python, jupyter]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: unsupported
        types_or: [python, jupyter, markdown]
        require_serial: true
      - id: ty
        name: ty
        entry: ty check
        language: unsupported
        files: ^(jaxfqe/|pyproject\.toml$)
        pass_filenames: false
