"""How a command reports a problem."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from weaveface.errors import ExportError, InputError


def explain(error: Exception | str) -> None:
    text = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
    print(f"error: {text}", file=sys.stderr)


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # Typer ends quietly on this.
    except (InputError, ExportError, OSError) as error:
        explain(error)
        raise typer.Exit(1) from None
