"""The `jaxfqe` command."""

import os
import sys
from collections.abc import Sequence

import jax

from jaxfqe._core.formatting import sanitize_text
from jaxfqe.cli import process
from jaxfqe.cli.arguments import parse_arguments, replace_keywords_with_flags
from jaxfqe.cli.commands import run_compare, run_evaluate
from jaxfqe.cli.demo import run_demo

_COMMANDS = {"demo": run_demo, "evaluate": run_evaluate, "compare": run_compare}
_USER_ERRORS = (ValueError, OSError, ModuleNotFoundError, MemoryError, jax.errors.JaxRuntimeError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default that of this process, and return the exit status."""
    if argv is None:
        process.set_up()
    try:
        options = parse_arguments(argv)
        _COMMANDS[options.command](options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes on exit
        return 141
    except _USER_ERRORS as error:
        message = replace_keywords_with_flags(_format_error(error))
        print(f"jaxfqe: error: {sanitize_text(message)}", file=sys.stderr)
        return 2
    return 0


def _format_error(error: Exception) -> str:
    is_jax_error = isinstance(error, jax.errors.JaxRuntimeError)
    if isinstance(error, MemoryError) or (is_jax_error and "out of memory" in str(error).lower()):
        return "out of memory. Use fewer episodes or observation columns."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
