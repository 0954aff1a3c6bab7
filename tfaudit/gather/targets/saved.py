"""Open a saved JSON report. Only its facts are read: everything else is judged again."""

import json
from dataclasses import dataclass
from pathlib import Path

from tfaudit.errors import AuditError
from tfaudit.gather.files import read_document
from tfaudit.model.codec import ShapeError, from_data
from tfaudit.model.facts import Facts
from tfaudit.model.report import SCHEMA_VERSION, Problem

MAX_REPORT_MB = 32


@dataclass(frozen=True)
class SavedAudit:
    facts: Facts


@dataclass(frozen=True)
class SavedReport:
    audits: tuple[SavedAudit, ...]
    errors: tuple[Problem, ...]


def read_saved(path: Path) -> SavedReport:
    try:
        data = json.loads(read_document(path, MAX_REPORT_MB))
    except (ValueError, RecursionError) as error:
        raise AuditError(f"{path}: not valid JSON: {error}") from error
    version = data.get("schema_version") if isinstance(data, dict) else None
    if version is None:
        raise AuditError(f"{path}: not a tfaudit report: it has no schema_version")
    if version != SCHEMA_VERSION:
        raise AuditError(
            f"{path}: has schema_version {version!r:.20}, and this tfaudit reads {SCHEMA_VERSION}"
        )
    try:
        saved = from_data(SavedReport, data, strict=False)
    except ShapeError as error:
        raise AuditError(f"{path}: not a whole tfaudit report: {error}") from error
    if not saved.audits and not saved.errors:
        raise AuditError(f"{path}: this report holds no audit")
    return saved
