"""The two ways in which a request fails."""


class UsageError(ValueError):
    """The options or the site's rules are wrong, so nothing can be audited."""


class AuditError(Exception):
    """One target cannot be audited. The message names the file and the cause."""


def describe(error: Exception) -> str:
    """One line for a failure, with its file where the system gave one."""
    if isinstance(error, OSError):
        cause = error.strerror or str(error)
        return f"{error.filename}: {cause}" if error.filename else cause
    if isinstance(error, AuditError):
        return str(error)
    return f"a fault in tfaudit itself, please report it: {error!r}"
