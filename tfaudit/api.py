"""Gather, then judge: the one path that the command and Python callers share."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Optional, Union, get_args

from tfaudit.errors import UsageError
from tfaudit.gather.install.layout import Location, absolute
from tfaudit.gather.job.environment import Environment
from tfaudit.gather.rulebook import load_rules
from tfaudit.gather.targets.gatherer import DEFAULT_TARGET, Gatherer, Result
from tfaudit.gather.targets.sweep import Sweeper
from tfaudit.judge import fit
from tfaudit.judge.audit import judge, situation_of
from tfaudit.model.facts import Count, Facts, Machine
from tfaudit.model.options import Options, parse_count, parse_cpus, parse_names
from tfaudit.model.report import SCHEMA_VERSION, Audit, Config, Problem, Report, Settings, Sweep, Threading
from tfaudit.model.rules import Rules

__all__ = ["Report", "UsageError", "audit"]

Target = Union[str, "os.PathLike[str]"]
Names = Union[str, Iterable[str]]
Progress = Callable[[Sequence[Location]], Iterable[Location]]

EXPECTABLE = tuple(name for name in get_args(Config) + get_args(Threading) if name != "unknown")


def audit(
    *targets: Target,
    cpus: Union[int, str, None] = None,
    processes: Optional[int] = None,
    inter_op: Optional[int] = None,
    intra_op: Optional[int] = None,
    thread_limit: Optional[int] = None,
    env: Optional[Mapping[str, str]] = None,
    clean_env: bool = False,
    keep_modules: bool = False,
    microarch: Optional[str] = None,
    expect: Names = (),
    ignore: Names = (),
    only: Names = (),
    recursive: bool = False,
    rules: Optional[Target] = None,
) -> Report:
    """Audit the targets, or with none what `python` would import. The keywords are the command's options.

    A target that cannot be audited is listed in the report's `errors`. Wrong options raise UsageError.
    """
    options, rulebook = prepare(
        cpus=cpus,
        processes=processes,
        inter_op=inter_op,
        intra_op=intra_op,
        thread_limit=thread_limit,
        env=env,
        clean_env=clean_env,
        keep_modules=keep_modules,
        microarch=microarch,
        expect=expect,
        ignore=ignore,
        only=only,
        rules=rules,
    )
    names = [os.fspath(target) for target in targets]
    return sweep(names, options, rulebook) if recursive else audit_each(names, options, rulebook)


def prepare(
    *,
    cpus: Union[int, str, None] = None,
    processes: Optional[int] = None,
    inter_op: Optional[int] = None,
    intra_op: Optional[int] = None,
    thread_limit: Optional[int] = None,
    env: Optional[Mapping[str, str]] = None,
    clean_env: bool = False,
    keep_modules: bool = False,
    microarch: Optional[str] = None,
    expect: Names = (),
    ignore: Names = (),
    only: Names = (),
    rules: Optional[Target] = None,
) -> tuple[Options, Rules]:
    rulebook = load_rules(None if rules is None else Path(rules))
    options = Options(
        machine=None if cpus is None else parse_cpus(cpus),
        processes=parse_count(processes, "--processes"),
        # To TensorFlow, a pool size of 0 means its default.
        inter_op=parse_count(inter_op or None, "--inter-op"),
        intra_op=parse_count(intra_op or None, "--intra-op"),
        thread_limit=parse_count(thread_limit, "--thread-limit"),
        env={name: str(value) for name, value in (env or {}).items()},
        clean_env=clean_env,
        keep_modules=keep_modules,
        microarch=microarch,
        expect=parse_names(expect, EXPECTABLE, "--expect"),
        ignore=parse_names(ignore, rulebook.finding, "--ignore"),
        only=parse_names(only, rulebook.finding, "--only"),
    )
    return options, rulebook


def audit_each(targets: Sequence[Optional[str]], options: Options, rules: Rules) -> Report:
    gatherer = Gatherer(options, rules)
    results = (
        (target or DEFAULT_TARGET, result)
        for target in targets or [None]
        for result in gatherer.target(target)
    )
    return report_of(results, options, rules)


def audit_one(target: Optional[str], options: Options, rules: Rules) -> Report:
    """For the commands that work on exactly one install."""
    report = audit_each([target], options, rules)
    if len(report.audits) > 1:
        raise UsageError(
            "\n  ".join(
                [f"{target} holds several installs; name one:", *(each.path for each in report.audits)]
            )
        )
    return report


def compare(a: str, b: str, options: Options, rules: Rules) -> Report:
    from tfaudit.judge.compare import compare as compare_audits

    first, second = audit_one(a, options, rules), audit_one(b, options, rules)
    audits = first.audits + second.audits
    comparison = compare_audits(audits[0], audits[1], rules) if len(audits) == 2 else None
    return Report(SCHEMA_VERSION, audits, first.errors + second.errors, comparison=comparison)


def settings(audit: Audit, options: Options, rules: Rules) -> tuple[Settings, Audit]:
    """The variables that fit, and the audit as it would be under them."""
    situation = situation_of(audit, rules)
    chosen = fit.settings(situation)
    return chosen, judge(audit.target, situation.under(chosen.for_this_job).facts, options, rules)


def sweep(roots: Sequence[str], options: Options, rules: Rules, progress: Progress = iter) -> Report:
    """Judges builds, so neither the caller's variables nor this host's CPU count apply."""
    if not roots:
        raise UsageError("--recursive needs a folder to search")
    machine = options.machine or Machine(Count(rules.limits.nominal_cpus, "nominal"))
    options = replace(options, machine=machine, clean_env=True)
    folders = [root for root in roots if os.path.isdir(root)]
    others = [root for root in roots if root not in folders]

    sweeper = Sweeper()
    found = [item for folder in folders for item in sweeper.walk(absolute(folder))]
    locations = [item for item in found if isinstance(item, Location)]
    skipped = tuple(item for item in found if isinstance(item, Problem))
    gatherer = Gatherer(options, rules, Environment({}))
    report = report_of(
        ((each.shown, gatherer.location(each, each.shown)) for each in progress(locations)), options, rules
    )
    rest = audit_each(others, options, rules) if others else Report(SCHEMA_VERSION, (), ())
    nothing = tuple(
        Problem(folder, f"{folder}: no TensorFlow in this tree") for folder in folders if not locations
    )
    return Report(
        SCHEMA_VERSION,
        tuple(sorted(report.audits + rest.audits, key=_worst_first)),
        report.errors + rest.errors + nothing,
        sweep=Sweep(
            f"judged for {machine.cpus.value} CPUs ({machine.cpus.source}), without this shell's variables",
            skipped,
        ),
    )


def report_of(results: Iterable[tuple[str, Result]], options: Options, rules: Rules) -> Report:
    audits, errors = [], []
    for target, result in results:
        if isinstance(result, Facts):
            audits.append(judge(target, result, options, rules))
        else:
            errors.append(result)
    return Report(SCHEMA_VERSION, tuple(audits), tuple(errors))


def _worst_first(audit: Audit) -> tuple[bool, int, bool, str]:
    return audit.build.config != "unknown", -audit.worst, audit.build.threading != "openmp", audit.path
