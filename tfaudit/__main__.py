"""The `tfaudit` command's entry point."""

import gc
import os
import sys


def main() -> None:
    _demote_pythonpath()
    gc.disable()  # imports leave no garbage, and collecting during them costs a tenth of an audit
    from tfaudit.cli.main import run

    gc.freeze()
    gc.enable()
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
