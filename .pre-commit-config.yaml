# The hooks run the pinned tools in .venv. `make hooks` installs both.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: unsupported
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: unsupported
        types_or: [python, jupyter]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: unsupported
        files: \.(h|cc|cu|cuh)$
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: unsupported
        files: ^ordpool_(keras|cli)/.*\.py$
        pass_filenames: false
