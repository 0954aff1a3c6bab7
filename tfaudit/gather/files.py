"""Open files that nobody vouches for."""

import os
import stat
from pathlib import Path
from typing import BinaryIO, Optional, Union

from tfaudit.errors import AuditError

MB = 1 << 20


def open_regular(path: Union[str, Path]) -> BinaryIO:
    """Refuse pipes and devices, which could block or never end."""
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        if os.path.islink(path):
            raise AuditError(f"{path}: a dangling link to {os.readlink(path)}") from None
        raise
    if not stat.S_ISREG(mode):
        raise AuditError(f"{path}: not a regular file")
    return open(path, "rb", buffering=0)


def read_bytes(path: Union[str, Path], limit_mb: int) -> bytes:
    with open_regular(path) as file:
        if os.fstat(file.fileno()).st_size > limit_mb * MB:
            raise AuditError(f"{path}: larger than the limit of {limit_mb} MB")
        return file.read()


def read_document(path: Path, limit_mb: int) -> str:
    """A file that a user wrote or saved."""
    try:
        return read_bytes(path, limit_mb).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise AuditError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def read_if_there(path: Union[str, Path], limit_mb: int = 16) -> Optional[str]:
    """A file that the audit can do without."""
    try:
        return os.fsdecode(read_bytes(path, limit_mb))
    except (OSError, AuditError, ValueError):
        return None


def list_if_there(folder: Union[str, Path]) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []
