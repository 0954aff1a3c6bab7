"""What gather observed. A report carries all of it, so that it can be judged again.

Saved reports must keep opening: a new field needs a default.
"""

from dataclasses import dataclass
from typing import Literal, Optional

System = Literal["linux", "macos", "windows"]
Origin = Literal["pip", "conda", "easybuild", "spack", "unknown"]
Family = Literal["gnu", "llvm"]  # Intel's OpenMP runtime is LLVM's under another name
BlasThreading = Literal["pthreads", "openmp", "tbb", "sequential", "unknown"]
Place = Literal["PYTHONPATH", "venv", "user site", "module", "system"]

INHERITED = "environment"


@dataclass(frozen=True)
class Evidence:
    marker: str
    file: str  # where it was found, or else where it would be
    found: bool
    id: str
    searched: tuple[str, ...]


@dataclass(frozen=True)
class Variable:
    name: str
    value: str
    source: str


@dataclass(frozen=True)
class Assignment:
    """A threading variable that the package sets when it is imported."""

    variable: Variable
    overrides: bool


@dataclass(frozen=True)
class Distribution:
    name: str
    version: str


@dataclass(frozen=True)
class Install:
    path: str
    system: System
    arch: str
    evidence: tuple[Evidence, ...]
    version: Optional[str] = None
    version_source: Optional[str] = None
    isa: Optional[tuple[str, ...]] = None
    gpu: Optional[Literal["cuda", "rocm"]] = None
    origin: Origin = "unknown"
    distributions: tuple[Distribution, ...] = ()  # all that claim the files
    conda_packages: tuple[str, ...] = ()  # name-version-build
    assignments: tuple[Assignment, ...] = ()
    left_out: tuple[str, ...] = ()


@dataclass(frozen=True)
class Runtime:
    """An OpenMP runtime that the process asks for. It has no path if it was not found or not sought."""

    name: str
    family: Family
    user: Literal["TensorFlow", "NumPy", "LD_PRELOAD"]
    path: Optional[str] = None
    found_by: Optional[str] = None


@dataclass(frozen=True)
class Blas:
    name: str
    threading: BlasThreading
    path: str
    found_by: str
    version: Optional[str] = None
    max_threads: Optional[int] = None
    yields: bool = False  # its idle threads call sched_yield

    @property
    def title(self) -> str:
        return f"{self.name} {self.version}" if self.version else self.name


@dataclass(frozen=True)
class Missing:
    name: str
    needed_by: str
    sought: tuple[str, ...]
    bundled: bool  # the install should hold it itself
    unusable: Optional[str] = None  # what is wrong with the file that the loader would stop at


@dataclass(frozen=True)
class Copy:
    path: str
    version: Optional[str]
    place: Place


@dataclass(frozen=True)
class Process:
    """What would load with this TensorFlow."""

    runtimes: tuple[Runtime, ...] = ()
    blas: Optional[Blas] = None
    missing: tuple[Missing, ...] = ()
    replaced: tuple[str, ...] = ()  # files that load instead of TensorFlow's own libraries
    environment_known: bool = False
    python: Optional[str] = None
    modules: tuple[str, ...] = ()
    copies: tuple[Copy, ...] = ()  # on the search path, the winner first
    left_out: tuple[str, ...] = ()


@dataclass(frozen=True)
class Count:
    value: int
    source: str

    def __post_init__(self) -> None:
        if self.value < 1:
            raise ValueError("a count must be at least 1")


@dataclass(frozen=True)
class Topology:
    """Of the CPUs in the mask."""

    sockets: int
    cores: int
    threads_per_core: int

    def __post_init__(self) -> None:
        if min(self.sockets, self.cores, self.threads_per_core) < 1:
            raise ValueError("sockets, cores and threads must be at least 1")


ONE_PROCESS = Count(1, "default")


@dataclass(frozen=True)
class Machine:
    cpus: Count
    topology: Optional[Topology] = None
    quota: Optional[Count] = None
    grant: Optional[Count] = None
    processes: Count = ONE_PROCESS  # that share these CPUs
    ranks: Count = ONE_PROCESS  # on the node: bound or not, they share the limit on threads
    thread_limit: Optional[Count] = None
    left_out: tuple[str, ...] = ()

    @property
    def allowed(self) -> Count:
        return min(filter(None, [self.cpus, self.quota, self.grant]), key=lambda count: count.value)


@dataclass(frozen=True)
class Cpu:
    name: str
    arch: str
    features: tuple[str, ...]  # those that the rules ask about
    unlisted: tuple[str, ...]  # those that the source could not have named
    source: str


@dataclass(frozen=True)
class Job:
    machine: Machine
    cpu: Optional[Cpu] = None
    variables: tuple[Variable, ...] = ()
    inter_op: Optional[Count] = None
    intra_op: Optional[Count] = None


@dataclass(frozen=True)
class Facts:
    install: Install
    process: Process
    job: Job
