"""Where installs keep TensorFlow."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from tfaudit.errors import AuditError
from tfaudit.gather.files import read_if_there

PACKAGES = ("tensorflow", "tensorflow_core")  # the second holds the libraries from 1.15 to 2.1
SITE_NAMES = ("site-packages", "dist-packages")
EXTENSIONS = ("_pywrap_tensorflow_internal.so", "_pywrap_tensorflow_internal.pyd")
FRAMEWORK = "libtensorflow_framework."

_SITES_IN_PREFIX = (
    "lib*/python*/*-packages",
    "local/lib*/python*/*-packages",
    "Lib/site-packages",
    "python*/*-packages",
    "*-packages",
    "*.data/p*lib",
)


@dataclass(frozen=True)
class Location:
    """A package directory, or a library that lies in none."""

    path: Path
    is_package: bool = True

    @property
    def site(self) -> Path:
        return self.path.parent

    @property
    def shown(self) -> str:
        return str(self.site if self.is_package and self.path.name in PACKAGES else self.path)

    def entry(self) -> Path:
        """The library that Python loads, which needs the others."""
        entry = entry_of(self.path) if self.is_package else self.path
        if entry is None:
            raise AuditError(
                f"{self.path}: has neither _pywrap_tensorflow_internal nor libtensorflow_framework"
            )
        return entry


def absolute(path: str) -> Path:
    """Keeps the links that the user named, unless `..` would then mean something else."""
    return Path(os.path.realpath(path) if ".." in Path(path).parts else os.path.abspath(path))


def entry_of(package: Path) -> Optional[Path]:
    inner = _listing(package / "python")
    extensions = [package / "python" / name for name in EXTENSIONS if name in inner]
    frameworks = [package / name for name in _listing(package) if name.startswith(FRAMEWORK)]
    return next(iter(extensions + frameworks), None)


def package_in(site: Path) -> Optional[Location]:
    """Also a package that is unreadable or has lost its libraries, so that reading it gives the cause."""
    candidates = [site / name for name in PACKAGES]
    if os.path.isdir(candidates[1]) and PACKAGES[1] in (read_if_there(candidates[0] / "__init__.py") or ""):
        candidates.reverse()
    for package in candidates:
        try:
            if entry_of(package) or (site.name in SITE_NAMES and _listing(package / "python")):
                return Location(package)
        except OSError:
            return Location(package)
    return None


def installs_in(folder: Path) -> list[Location]:
    """`folder` is site-packages, the package itself, or a prefix with any number of Pythons."""
    os.listdir(folder)  # fails with the cause if the folder is closed to us
    if (
        folder.name in PACKAGES
        and (found := package_in(folder.parent))
        and os.path.isfile(folder / "__init__.py")
    ):
        return [found]
    sites = [folder, *(site for pattern in _SITES_IN_PREFIX for site in sorted(folder.glob(pattern)))]
    sites.sort(
        key=lambda site: (
            Path(os.path.realpath(site)) != Path(os.path.realpath(folder), site.relative_to(folder))
        )
    )
    distinct: dict[str, Location] = {}
    for location in filter(None, map(package_in, sites)):
        distinct.setdefault(os.path.realpath(location.path), location)
    return list(distinct.values()) or ([Location(folder)] if entry_of(folder) else [])


def location_of_library(library: Path) -> Location:
    """One of a package's own libraries stands for the package, as the others complete its evidence."""
    package = library.parent.parent if library.name in EXTENSIONS else library.parent
    ours = library.name in EXTENSIONS or library.name.startswith(
        (FRAMEWORK, "libtensorflow_cc.", "_pywrap_tensorflow_c")
    )
    if package.name == "python":
        package = package.parent
    if ours and package.name in PACKAGES and entry_of(package):
        return Location(package)
    return Location(library, is_package=False)


def _listing(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
