"""Findings about variables that are wrong, or that nothing reads."""

from collections.abc import Iterator
from typing import Optional

from tfaudit.judge import values
from tfaudit.judge.findings.wording import applies, say
from tfaudit.judge.situation import INTRA_OP, OMP_NUM_THREADS, Situation
from tfaudit.judge.threads import setting
from tfaudit.model.names import meant_for
from tfaudit.model.report import Finding

_RUNTIMES = {"gnu": "libgomp", "llvm": "the OpenMP runtime"}


def unusable_variables(situation: Situation) -> Iterator[Finding]:
    for name in situation.variables:
        if name in situation.rules.variable:
            finding = _invalid(situation, name) or _ineffective(situation, name)
        else:
            real = meant_for(name, situation.rules)
            words = {"setting": setting(situation, name), "name": name, "real": real}
            finding = say(situation, "ineffective-variable", "near_miss", **words) if real else None
        if finding:
            yield finding


def _invalid(situation: Situation, name: str) -> Optional[Finding]:
    rule, text = situation.rules.variable[name], situation.value(name)
    reader, aborts = None, False
    if "pools" in rule.readers and situation.reads_pool_variables:
        number = values.tensorflow_integer(text)
        negative = name == INTRA_OP and number is not None and number < 0
        aborts = negative and applies(situation, "invalid-variable", "negative_aborts")
        reader = "TensorFlow" if number is None or negative else None
    for switch in situation.switches[:1]:
        if switch.variable == name and values.switch_position(text, switch) is None:
            reader, aborts = "TensorFlow", switch.junk_aborts
    # A BLAS takes an empty value for an unset one, without complaint.
    if _blas_reads(situation, name) and text.strip() and values.leading_integer(text) is None:
        reader = "NumPy's BLAS"
    for family in situation.families:
        if family in rule.readers and not values.openmp_accepts(text, rule, family):
            reader = _RUNTIMES[family]
    if reader is None:
        return None
    words = {"setting": setting(situation, name), "name": name, "reader": reader, "example": rule.example}
    return say(situation, "invalid-variable", "aborts" if aborts else "main", **words)


def _blas_reads(situation: Situation, name: str) -> bool:
    return situation.blas_pool is not None and name in situation.blas_pool.variables


def _ineffective(situation: Situation, name: str) -> Optional[Finding]:
    case = _why_unread(situation, name) if situation.build.config != "unknown" else None
    if case is None:
        return None
    switch = situation.switches[0].variable if situation.switches else ""
    blas = situation.facts.process.blas
    return say(
        situation,
        "ineffective-variable",
        case,
        setting=setting(situation, name),
        switch=switch,
        blas=blas and blas.name,
    )


def _why_unread(situation: Situation, name: str) -> Optional[str]:
    readers = situation.rules.variable[name].readers
    if "pools" in readers:
        return None if situation.reads_pool_variables else "too_old"
    if "switch" in readers:
        if not situation.switches:
            return "no_switch"
        return None if situation.switches[0].variable == name else "other_switch"
    if name == OMP_NUM_THREADS:
        return None if situation.build.threading == "openmp" else "not_openmp"
    if "blas" in readers:
        # MKL's variables also reach the libmklml of early MKL builds.
        known = situation.blas_pool is not None and not (
            name.startswith("MKL") and situation.build.config == "mkl"
        )
        return "other_blas" if known and not _blas_reads(situation, name) else None
    return "no_runtime" if readers and not set(readers) & set(situation.families) else None
