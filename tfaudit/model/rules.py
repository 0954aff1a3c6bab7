"""The shape of rules/*.toml. Site rules must keep opening: a new field needs a default."""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal, Optional

from packaging.version import Version

from tfaudit.model.facts import BlasThreading, Family, System
from tfaudit.model.report import Config, Severity, Threading

Reader = Literal["pools", "switch", "gnu", "llvm", "blas"]


def matches_any(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def release(version: Optional[str]) -> Optional[tuple[int, int]]:
    """Major and minor, so that 2.5.0rc1 and a site's 2.5.0+local both count as 2.5."""
    try:
        parsed = Version(version or "")
    except ValueError:
        return None
    return parsed.major, parsed.minor


def _check_releases(*versions: Optional[str]) -> None:
    for version in versions:
        if version is not None and release(version) is None:
            raise ValueError(f"{version!r} is not a version")


@dataclass(frozen=True)
class Marker:
    """Markers that share an id are spellings of one thing: any of them counts."""

    id: str
    kind: Literal["string", "export", "import", "link"]
    pattern: str
    label: str = ""
    home: Literal["core", "kernels"] = "core"

    def __post_init__(self) -> None:
        if not self.pattern:
            raise ValueError("the pattern is empty")


@dataclass(frozen=True)
class When:
    found: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    arch: Optional[str] = None
    not_arch: Optional[str] = None
    system: Optional[System] = None
    since: Optional[str] = None
    before: Optional[str] = None

    def __post_init__(self) -> None:
        _check_releases(self.since, self.before)


@dataclass(frozen=True)
class Decision:
    id: str
    when: When
    config: Config
    threading: Threading
    because: str = "a site rule says so"
    matches: tuple[str, ...] = ()
    rejects: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if (self.config == "unknown") != (self.threading == "unknown"):
            raise ValueError("config and threading must both be unknown, or neither")

    @property
    def confirmed(self) -> bool:
        return any(not sample.startswith("fixture:") for sample in self.matches)


@dataclass(frozen=True)
class Switch:
    """How oneDNN's operations are turned on and off."""

    when: When
    variable: str
    on: str
    off: str
    grammar: Literal["integer", "boolean"]
    junk_aborts: bool
    default: bool
    on_for_cpus_with: tuple[str, ...] = ()


@dataclass(frozen=True)
class InterOp:
    when: When
    formula: Literal["divide-default", "divide-variable"]


@dataclass(frozen=True)
class Helpers:
    when: When
    fixed: int
    per_cpu: int = 0


@dataclass(frozen=True)
class Reading:
    newest_release: str
    libraries: tuple[str, ...]
    settled_by: tuple[tuple[str, ...], ...]
    proof: tuple[str, ...]
    shown: tuple[str, ...]

    def __post_init__(self) -> None:
        _check_releases(self.newest_release)


@dataclass(frozen=True)
class Limits:
    too_many: float
    nominal_cpus: int
    crowded_share: float
    spinning_system_share: float
    idle_load: float
    idle_threads_per_cpu: float
    least_gain: float

    def __post_init__(self) -> None:
        if self.too_many < 1 or self.nominal_cpus < 1:
            raise ValueError("too_many and nominal_cpus must be at least 1")


@dataclass(frozen=True)
class OpenMp:
    files: dict[str, Family]
    llvm_export: str
    bundled: tuple[str, ...]

    def family(self, name: str) -> Optional[Family]:
        return next((family for pattern, family in self.files.items() if fnmatchcase(name, pattern)), None)


@dataclass(frozen=True)
class BlasRule:
    name: str
    files: tuple[str, ...]
    exports: tuple[str, ...] = ()
    strings: tuple[str, ...] = ()
    threading: Optional[BlasThreading] = None  # else read from the imports


@dataclass(frozen=True)
class BlasPool:
    variables: tuple[str, ...]
    default: Literal["cpus", "cores", "one"]
    capped: bool  # at the default size


@dataclass(frozen=True)
class MklLayer:
    threading: BlasThreading
    runtime: Optional[str] = None


@dataclass(frozen=True)
class Instructions:
    guard_ids: dict[str, int]
    worthwhile: dict[str, str]  # feature: the compiler flag that uses it


@dataclass(frozen=True)
class VariableRule:
    readers: tuple[Reader, ...]
    valid: Optional[str] = None
    valid_llvm: Optional[str] = None  # where LLVM's runtime differs
    example: str = ""
    mistaken_for: tuple[str, ...] = ()
    modelled: bool = True

    def __post_init__(self) -> None:
        try:
            re.compile(self.valid or ""), re.compile(self.valid_llvm or "")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from error


@dataclass(frozen=True)
class Case:
    message: str
    advice: str = ""
    severity: Optional[Severity] = None  # else the finding's


@dataclass(frozen=True)
class FindingRule:
    severity: Severity
    summary: str
    explanation: str
    case: dict[str, Case]
    when: dict[str, When] = field(default_factory=dict)


@dataclass(frozen=True)
class ConfigRule:
    title: str
    explanation: str


@dataclass(frozen=True)
class Rules:
    reading: Reading
    marker: tuple[Marker, ...]
    decision: tuple[Decision, ...]
    config: dict[str, ConfigRule]
    switch: tuple[Switch, ...]
    inter_op: tuple[InterOp, ...]
    helpers: tuple[Helpers, ...]
    limits: Limits
    openmp: OpenMp
    blas: tuple[BlasRule, ...]
    blas_pool: dict[str, BlasPool]
    mkl_layer: dict[str, MklLayer]
    instructions: Instructions
    variable: dict[str, VariableRule]
    finding: dict[str, FindingRule]
    phrase: dict[str, str]

    def __post_init__(self) -> None:
        conditions = [
            *(row.when for row in self.decision),
            *(row.when for row in self.switch),
            *(row.when for row in self.inter_op),
            *(row.when for row in self.helpers),
            *(when for rule in self.finding.values() for when in rule.when.values()),
        ]
        named = {name for when in conditions for name in when.found + when.absent}
        named.update(self.reading.proof, self.reading.shown, *self.reading.settled_by)
        if unknown := named - {marker.id for marker in self.marker}:
            raise ValueError(f"no marker has the id {min(unknown)!r}")
        if undeclared := {row.variable for row in self.switch} - self.variable.keys():
            raise ValueError(f"the switch {min(undeclared)!r} has no entry under [variable]")
        for name in self.variable:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise ValueError(f"{name!r} is not the name of a variable")
