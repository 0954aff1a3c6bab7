"""Find every install in a tree."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Union

from tfaudit.gather.install.layout import PACKAGES, SITE_NAMES, Location, package_in
from tfaudit.model.report import Problem

MAX_DEPTH = 40

_NEVER_HOLD_INSTALLS = (".git", "__pycache__", "conda-meta")


class Sweeper:
    """Visits each folder once, however many links and roots lead to it."""

    def __init__(self) -> None:
        self._visited: set[tuple[int, int]] = set()

    def walk(self, root: Path) -> Iterator[Union[Location, Problem]]:
        """The installs, and the folders that were skipped. Links come last, so real paths name the rows."""
        links = [(root, 0)]
        for link in links:
            stack = [link]
            while stack:
                folder, depth = stack.pop()
                try:
                    if folder.is_symlink() and depth and _leads_upward(folder):
                        yield Problem(str(folder), "a link to a folder above it")
                    elif depth > MAX_DEPTH:
                        yield Problem(str(folder), f"deeper than the limit of {MAX_DEPTH} levels")
                    elif self._first_visit(folder):
                        found, children = self._look(folder, depth)
                        yield from found
                        links += [(child, depth + 1) for child, is_link in children if is_link]
                        stack += [(child, depth + 1) for child, is_link in reversed(children) if not is_link]
                except OSError as error:
                    yield Problem(str(error.filename or folder), error.strerror or str(error))

    def _first_visit(self, folder: Path) -> bool:
        status = folder.stat()
        seen = (status.st_dev, status.st_ino) in self._visited
        self._visited.add((status.st_dev, status.st_ino))
        return not seen

    def _look(self, folder: Path, depth: int) -> tuple[list[Location], list[tuple[Path, bool]]]:
        with os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing}
        is_package = "__init__.py" in entries and folder.name not in SITE_NAMES
        site = folder.parent if is_package and folder.name in PACKAGES else folder
        location = package_in(site) if site != folder or entries.keys() & PACKAGES else None
        # A closed folder named tensorflow may be anything, so it is listed as any other is.
        if location and not os.access(location.path, os.R_OK | os.X_OK, effective_ids=True):
            location = None
        found = (
            [location] if location and (location.path == folder or self._first_visit(location.path)) else []
        )
        if location or (is_package and depth):
            return found, []
        if folder.name in SITE_NAMES:
            entries = {
                name: entry for name, entry in entries.items() if name in PACKAGES or name.endswith(".egg")
            }
        folders = [
            entry
            for name, entry in sorted(entries.items())
            if name not in _NEVER_HOLD_INSTALLS and _may_be_folder(entry)
        ]
        return [], [(Path(entry.path), entry.is_symlink()) for entry in folders]


def _may_be_folder(entry: "os.DirEntry[str]") -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return True  # a looping link: the visit will list it with its cause


def _leads_upward(link: Path) -> bool:
    return Path(os.path.realpath(link.parent)).is_relative_to(os.path.realpath(link))
