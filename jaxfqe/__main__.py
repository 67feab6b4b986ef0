"""`python -m jaxfqe`, which is the same as the `jaxfqe` command."""

from __future__ import annotations

from jaxfqe.cli import main

raise SystemExit(main())
