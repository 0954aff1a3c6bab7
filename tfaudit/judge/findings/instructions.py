"""Findings about the instructions that the build needs and the CPU has."""

from collections.abc import Iterator
from typing import Optional

from tfaudit.judge.findings.wording import say
from tfaudit.judge.situation import Situation
from tfaudit.model.report import Finding


def why_not_compared(situation: Situation) -> Optional[str]:
    build, cpu = situation.build, situation.facts.job.cpu
    if build.isa is None:
        return "what this build needs is unknown"
    if cpu is None or cpu.arch != build.arch:
        return f"no {build.arch} CPU to compare with; --microarch names one"
    if doubtful := [
        name for name in build.isa if name not in cpu.features and not _can_tell(situation, name)
    ]:
        return f"it cannot be told whether {cpu.name} has {', '.join(doubtful)}"
    return None


def instructions(situation: Situation) -> Iterator[Finding]:
    build, cpu = situation.build, situation.facts.job.cpu
    if build.isa is None or cpu is None or cpu.arch != build.arch:
        return
    worthwhile = situation.rules.instructions.worthwhile
    lacking = [name for name in build.isa if name not in cpu.features and _can_tell(situation, name)]
    unused = [name for name in worthwhile if name in cpu.features and name not in build.isa]
    case = "power" if build.arch == "ppc64le" else "main"
    words = {"cpu": cpu.name, "source": cpu.source}
    if lacking:
        yield say(situation, "missing-instructions", case, features=", ".join(lacking), **words)
    elif unused:
        yield say(
            situation,
            "unused-instructions",
            case,
            features=", ".join(unused),
            flag=worthwhile[unused[0]],
            **words,
        )


def _can_tell(situation: Situation, feature: str) -> bool:
    cpu = situation.facts.job.cpu
    return cpu is not None and feature not in cpu.unlisted and not feature.startswith("feature_")
