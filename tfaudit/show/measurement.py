"""What `probe` and `tune` measured, as text."""

import math
import shlex
from collections.abc import Iterator

from tfaudit.model.measurement import Measured, Trial, Tuning
from tfaudit.model.report import Audit
from tfaudit.model.rules import Rules
from tfaudit.model.text import assignments, counted
from tfaudit.show.audit import threads_line, title, verdict, write_findings
from tfaudit.show.page import Page

_CHART_WIDTH, _CHART_HEIGHT, _BAR_WIDTH = 60, 6, 24
_STOPPED = {"timeout": "stopped at the time limit", "interrupt": "interrupted"}


def write_measured(page: Page, measured: Measured, audits: tuple[Audit, ...], rules: Rules) -> None:
    page.gap()
    page.heading(shlex.join(measured.command))
    page.gap()
    cpu_time = f"{measured.user_s:.2f} s user, {measured.system_s:.2f} s system"
    peaks = f"{counted(measured.threads, 'thread')} at the peak, {measured.runnable} runnable at once"
    ending = _STOPPED[measured.stopped] if measured.stopped else f"exit status {measured.exit_status}"
    page.field("Time", f"{measured.wall_s:.2f} s wall, {cpu_time}; {ending}")
    page.field(
        "Switches",
        f"{measured.voluntary_switches:,} voluntary, {measured.involuntary_switches:,} involuntary",
    )
    page.field(
        "Masks",
        *filter(None, [", ".join(f"{count} on CPUs {cpus}" for cpus, count in measured.masks.items())]),
    )
    page.field("Loaded", *measured.libraries or ["no OpenMP or BLAS library"], wrap=False)
    page.field("Measured", f"{peaks}, on {counted(measured.cpus, 'CPU')}")
    for audit in audits:
        page.field("Predicted", f"{audit.threads.total} threads in a process; {threads_line(audit)}")
        page.field("Build", title(audit), verdict(audit, rules))
    if measured.tensorflow_threads is None:
        page.field("Predicted", "nothing: the command was not seen to load TensorFlow")
    page.gap()
    page.field("Runnable", *_chart(measured), wrap=False)
    page.gap()
    page.field("Result", *(f"{each.id}: {each.message}" for each in measured.diagnoses))
    page.field("Differs", *measured.disagreements)
    for audit in audits:
        write_findings(page, tuple(finding for finding in audit.findings if finding.severity != "note"))


def _chart(measured: Measured) -> Iterator[str]:
    """The most runnable threads in each slice of time. The row that holds the CPU count is marked."""
    samples = measured.samples
    if len(samples) < 2:
        return
    count = min(_CHART_WIDTH, len(samples))
    slices = [samples[len(samples) * i // count : len(samples) * (i + 1) // count] for i in range(count)]
    columns = [max(sample.runnable for sample in part) for part in slices]
    top = max(*columns, measured.cpus)
    levels = {math.ceil(top * row / _CHART_HEIGHT) for row in range(1, _CHART_HEIGHT + 1)}
    for level in sorted(levels | {1, measured.cpus}, reverse=True):
        is_limit = level == measured.cpus
        row = "".join("#" if column >= level else "-" if is_limit else " " for column in columns)
        yield f"{level:4} |{row}{' CPUs' if is_limit else ''}".rstrip()
    yield f"     +{'-' * count} {measured.wall_s:.1f} s"


def write_tuning(page: Page, tuning: Tuning) -> None:
    direction = "higher" if tuning.higher_is_better else "lower"
    page.gap()
    page.heading(f"{tuning.metric}, {direction} is better: {shlex.join(tuning.command)}")
    page.gap()
    longest = max((abs(trial.median) for trial in tuning.trials if trial.median), default=1.0)
    page.table(
        [("setting", "", "median", "spread", "runs"), *(_row(trial, longest) for trial in tuning.trials)]
    )
    page.gap()
    if tuning.stopped == "interrupt":
        page.paragraph("Interrupted; these are the results so far.")
    page.paragraph(tuning.conclusion)
    for trial in tuning.trials:
        if trial.name == tuning.winner:
            page.paragraph(f"  export {assignments(trial.variables)}")


def _row(trial: Trial, longest: float) -> tuple[str, ...]:
    if trial.median is None:
        return trial.name, trial.failure or "not run", "", "", ""
    bar = "#" * max(1, round(_BAR_WIDTH * abs(trial.median) / longest))
    spread = f"{min(trial.values):.4g} to {max(trial.values):.4g}"
    return trial.name, bar, f"{trial.median:.4g}", spread, str(len(trial.values))
