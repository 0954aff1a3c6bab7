"""Take out of a wheel what an audit reads, and nothing else."""

import contextlib
import os
import re
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tfaudit.errors import AuditError
from tfaudit.gather.binary.formats import open_binary
from tfaudit.gather.files import MB, open_regular
from tfaudit.gather.install.layout import EXTENSIONS, FRAMEWORK, Location, package_in

MAX_INDEX_MB = 16
MAX_MEMBERS = 100_000
MAX_UNPACKED_MB = 4096
MAX_RATIO = 100  # of a member above 1 MB; real libraries shrink to a quarter

_DESCRIPTIONS = re.compile(
    r"[^/]+\.dist-info/(METADATA|RECORD|WHEEL)"
    r"|tensorflow(_core)?/(__init__|python/platform/build_info|tools/pip_package/setup)\.py"
)


@contextlib.contextmanager
def unpacked(wheel: Path) -> Iterator[Location]:
    with tempfile.TemporaryDirectory(prefix="tfaudit-") as scratch:
        site = Path(os.path.realpath(scratch))
        try:
            with open_regular(wheel) as file:
                _check_index_size(file, wheel)
                _Unpacker(zipfile.ZipFile(file), wheel, site).unpack()
            if (location := package_in(site)) is None:
                raise AuditError(
                    f"{wheel}: holds no TensorFlow libraries; it may only depend on the wheel that does"
                )
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError) as error:
            raise AuditError(f"{wheel}: not a readable wheel ({error})") from error
        except OSError as error:
            raise AuditError(f"{wheel}: cannot be unpacked in {site.parent}: {error.strerror}") from error
        except AuditError as error:
            raise AuditError(str(error).replace(str(site), str(wheel))) from error
        yield location


def _check_index_size(file: BinaryIO, wheel: Path) -> None:
    """zipfile reads the whole index at once, so its size is taken from the archive's end first."""
    file.seek(max(0, os.fstat(file.fileno()).st_size - (1 << 16) - 22))
    _, signature, end = file.read().rpartition(b"PK\x05\x06")
    if signature and len(end) >= 12 and struct.unpack_from("<I", end, 8)[0] > MAX_INDEX_MB * MB:
        raise AuditError(f"{wheel}: its index is larger than the limit of {MAX_INDEX_MB} MB")


class _Unpacker:
    def __init__(self, archive: zipfile.ZipFile, wheel: Path, site: Path) -> None:
        self._archive, self._wheel, self._site = archive, wheel, site
        self._room = MAX_UNPACKED_MB * MB
        if len(archive.infolist()) > MAX_MEMBERS:
            raise AuditError(f"{wheel}: has more than the limit of {MAX_MEMBERS} members")
        self._members = {
            re.sub(r"^[^/]+\.data/(purelib|platlib)/", "", member.filename): member
            for member in archive.infolist()
        }

    def unpack(self) -> None:
        by_name: dict[str, list[str]] = {}
        for path in self._members:
            if _DESCRIPTIONS.fullmatch(path):
                self._extract(path)
            elif "/include/" not in path:
                by_name.setdefault(os.path.basename(path), []).append(path)
        queue = [name for name in by_name if name in EXTENSIONS] or [
            name for name in by_name if name.startswith(FRAMEWORK)
        ]
        for name in queue:
            for path in by_name.pop(name, []):
                with open_binary(str(self._extract(path))) as binary:
                    queue.extend(binary.needed)

    def _extract(self, path: str) -> Path:
        member = self._members[path]
        self._room -= member.file_size
        if path.startswith("/") or ".." in path.split("/"):
            raise AuditError(f"{self._wheel}: the member {member.filename} points outside the wheel")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise AuditError(f"{self._wheel}: {path} is not deflated, as a wheel's members are")
        if self._room < 0:
            raise AuditError(f"{self._wheel}: unpacks to more than the limit of {MAX_UNPACKED_MB} MB")
        if member.file_size > max(MB, MAX_RATIO * member.compress_size):
            raise AuditError(f"{self._wheel}: {path} is compressed more than the limit of {MAX_RATIO} to 1")
        target = self._site / path
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._archive.open(member) as source, target.open("wb") as sink:
            shutil.copyfileobj(source, sink, MB)
        return target
