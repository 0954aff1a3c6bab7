"""What a measured run means, and where it differs from the prediction."""

import os
from collections.abc import Iterator

from tfaudit.model.measurement import Diagnosis, Measured
from tfaudit.model.report import Audit
from tfaudit.model.rules import Rules
from tfaudit.model.text import counted, fill

_LEAST_SAMPLES = 3
_LEAST_CPU_S = 0.3  # below this, start-up is all there is to see
_MANY_THREADS = 8


def diagnose(measured: Measured, rules: Rules) -> tuple[Diagnosis, ...]:
    found = dict(_symptoms(measured, rules))
    if not measured.succeeded:
        found["failed"] = {}
    cpus = counted(measured.cpus, "CPU")
    return tuple(
        Diagnosis(name, str(fill(rules.phrase[f"probe_{name}"], cpus=cpus, **values)))
        for name, values in (found or {"fine": {}}).items()
    )


def _symptoms(measured: Measured, rules: Rules) -> Iterator[tuple[str, dict[str, object]]]:
    limits, cpus = rules.limits, measured.cpus
    parallel = [sample.runnable for sample in measured.samples if sample.runnable > 1]
    # One more is allowed for the thread that hands out the work.
    crowded = [runnable for runnable in parallel if runnable > limits.too_many * cpus + 1]
    if len(crowded) >= max(_LEAST_SAMPLES, limits.crowded_share * len(parallel)):
        yield (
            "oversubscribed",
            {"runnable": measured.runnable, "share": f"{len(crowded) / len(parallel):.0%}"},
        )

    cpu_s = measured.user_s + measured.system_s
    if len(parallel) >= _LEAST_SAMPLES and measured.system_s >= max(
        _LEAST_CPU_S, limits.spinning_system_share * cpu_s
    ):
        yield "spinning", {"share": f"{measured.system_s / cpu_s:.0%}"}

    masked = sum(measured.masks.values())
    for mask, count in measured.masks.items():
        if mask.isdigit() and cpus > 1 and count > max(1, masked / 2):
            yield "pinned", {"pinned": count, "threads": masked, "cpu": mask}

    load = cpu_s / (measured.wall_s * cpus) if measured.wall_s else 1
    if measured.threads >= max(_MANY_THREADS, limits.idle_threads_per_cpu * cpus) and load < limits.idle_load:
        yield "idle", {"threads": measured.threads, "load": f"{load:.0%}"}


def disagreements(measured: Measured, audit: Audit, rules: Rules) -> Iterator[str]:
    seen, predicted = measured.tensorflow_threads, audit.threads.total
    if seen is not None and seen != predicted:
        yield str(
            fill(
                rules.phrase["probe_more" if seen > predicted else "probe_fewer"],
                seen=seen,
                predicted=predicted,
            )
        )
    process = audit.facts.process
    expected = {runtime.path for runtime in process.runtimes}
    for path in measured.libraries:
        if rules.openmp.family(os.path.basename(path)) and path not in expected:
            yield str(fill(rules.phrase["probe_unpredicted"], library=path))
    if process.blas and process.blas.path not in measured.libraries:
        yield str(fill(rules.phrase["probe_unseen"], library=process.blas.path))
