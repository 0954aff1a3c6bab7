"""The `tfaudit` command's entry point."""

import os
import sys


def main() -> None:
    _demote_pythonpath()
    from tfaudit.cli.main import run

    run(sys.argv[1:])


def _demote_pythonpath() -> None:
    """Prefer our own dependencies to a loaded module's, which may be built for another Python.

    The entries stay, at the end, as tfaudit may itself be a module. The variable is evidence and stays too.
    """
    home = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    entries = os.environ.get("PYTHONPATH", "")
    foreign = {os.path.abspath(entry) for entry in entries.split(os.pathsep)} if entries else set()
    sys.path.sort(key=lambda entry: (entry in foreign) + (entry in foreign and entry != home))


if __name__ == "__main__":
    main()
