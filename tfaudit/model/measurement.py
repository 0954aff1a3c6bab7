"""What `probe` and `tune` add to a report."""

from dataclasses import dataclass
from typing import Literal, Optional

Stopped = Literal["timeout", "interrupt"]


@dataclass(frozen=True)
class Sample:
    time_s: float
    threads: int
    runnable: int


@dataclass(frozen=True)
class Diagnosis:
    id: str
    message: str


@dataclass(frozen=True)
class Measured:
    command: tuple[str, ...]
    exit_status: int  # negative for a signal
    stopped: Optional[Stopped]
    wall_s: float
    user_s: float
    system_s: float
    voluntary_switches: int
    involuntary_switches: int
    cpus: int
    threads: int
    runnable: int
    tensorflow_threads: Optional[int]  # the peak of one TensorFlow process, less a passing helper
    masks: dict[str, int]  # threads by CPU list, at the peak
    libraries: tuple[str, ...]
    samples: tuple[Sample, ...]
    diagnoses: tuple[Diagnosis, ...] = ()
    disagreements: tuple[str, ...] = ()

    @property
    def succeeded(self) -> bool:
        return self.exit_status == 0 and not self.stopped


@dataclass(frozen=True)
class Trial:
    name: str
    variables: dict[str, str]  # empty for the command as it is
    values: tuple[float, ...] = ()
    median: Optional[float] = None
    exit_status: int = 0
    failure: Optional[str] = None


@dataclass(frozen=True)
class Tuning:
    command: tuple[str, ...]
    metric: str
    higher_is_better: bool
    trials: tuple[Trial, ...]  # best first, then those that are not ranked
    winner: Optional[str]
    conclusion: str
    stopped: Optional[Stopped]

    @property
    def succeeded(self) -> bool:
        """Whether the command ran as it is."""
        return any(trial.median is not None and not trial.variables for trial in self.trials)
