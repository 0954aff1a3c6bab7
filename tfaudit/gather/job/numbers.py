"""Numbers as the kernel and the launchers write them. What is malformed counts as not given."""

import re
from typing import Optional

_MOST_CPUS = 1 << 16


def positive(text: Optional[str]) -> Optional[int]:
    match = re.fullmatch(r"\s*([0-9]{1,18})\s*", text or "")
    return int(match[1]) or None if match else None


def cpu_list(text: Optional[str]) -> frozenset[int]:
    """`0-3,8` is five CPUs."""
    ranges = [
        re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", part) for part in (text or "").strip().split(",")
    ]
    spans = [range(int(match[1]), int(match[2] or match[1]) + 1) for match in ranges if match]
    return (
        frozenset().union(*spans)
        if len(spans) == len(ranges) and sum(map(len, spans)) <= _MOST_CPUS
        else frozenset()
    )


def format_cpu_list(cpus: frozenset[int]) -> str:
    firsts = sorted(cpu for cpu in cpus if cpu - 1 not in cpus)
    lasts = sorted(cpu for cpu in cpus if cpu + 1 not in cpus)
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts))
