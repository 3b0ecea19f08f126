"""The `tilery` command."""

import io
import os
import sys

from tilery.base.errors import TileryError


def main() -> None:
    """Run the command. Exit with 0, with 1 after an error, or with 2 for invalid usage."""
    from tilery.cli.commands import app

    # Escape output that the terminal cannot encode. Undecodable input is rejected where it is used.
    for stream, errors in ((sys.stdout, "backslashreplace"), (sys.stdin, "surrogateescape")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
    try:
        app(prog_name="tilery")
    except (TileryError, MemoryError) as error:
        # A call's source location would point into this package, which does not help the user.
        message = getattr(error, "description", None) or str(error)
        sys.exit(f"error: {message or 'Out of memory.'}")
    except OSError as error:
        prefix = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        sys.exit(f"error: {prefix}{error.strerror or error}")
