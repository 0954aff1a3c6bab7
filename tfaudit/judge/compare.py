"""What differs between two audits, and what that means."""

from tfaudit.judge.audit import situation_of
from tfaudit.judge.findings.wording import lasting_fix
from tfaudit.model.report import Audit, Comparison, Difference
from tfaudit.model.rules import Rules
from tfaudit.model.text import counted, fill

# When both have the same config, these are the next places to look.
_BEAR_ON_SPEED = ("version", "oneDNN operations", "instructions", "BLAS", "GPU", "CPUs", "pools")


def compare(a: Audit, b: Audit, rules: Rules) -> Comparison:
    left, right = _aspects(a), _aspects(b)
    differences = tuple(
        Difference(name, left[name], right[name]) for name in left if left[name] != right[name]
    )
    meaning, advice = _interpret(a, b, [difference.aspect for difference in differences], rules)
    return Comparison(
        builds_differ=(a.build.config, a.build.threading) != (b.build.config, b.build.threading),
        differences=differences,
        same=tuple(name for name in left if left[name] == right[name]),
        meaning=str(meaning),
        advice=str(advice),
    )


def _aspects(audit: Audit) -> dict[str, str]:
    build, threads, process = audit.build, audit.threads, audit.facts.process
    runtimes = sorted({runtime.name for runtime in process.runtimes if runtime.user == "TensorFlow"})
    blas = process.blas
    teams = f" x {threads.openmp_team} OpenMP" if threads.openmp_team else ""
    return {
        "version": audit.version or "unknown",
        "platform": f"{build.arch} {build.system}",
        "config": build.config,
        "threading": build.threading,
        "OpenMP runtime": ", ".join(runtimes) or "none",
        "oneDNN operations": {True: "on", False: "off", None: "unknown"}[audit.onednn.enabled],
        "instructions": " ".join(build.isa or ["unknown"]),
        "BLAS": f"{blas.title} {blas.threading}" if blas else "not found",
        "GPU": {"cuda": "CUDA", "rocm": "ROCm"}.get(build.gpu or "", "none"),
        "CPUs": str(threads.allowed_cpus),
        "variables": " ".join(f"{each.name}={each.value}" for each in audit.facts.job.variables) or "none",
        "pools": f"{threads.inter_op} inter-op{teams}, {threads.intra_op} intra-op",
        "busy threads": str(threads.busy),
        "findings": ", ".join(dict.fromkeys(finding.id for finding in audit.findings)) or "none",
    }


def _interpret(a: Audit, b: Audit, aspects: list[str], rules: Rules) -> tuple[str, str]:
    def phrase(name: str, /, **values: object) -> str:
        return fill(rules.phrase[name], **values)

    if "unknown" in (a.build.config, b.build.config):
        return phrase("compare_unknown"), phrase("compare_measure")
    on_openmp = [(side, audit) for side, audit in (("A", a), ("B", b)) if audit.build.threading == "openmp"]
    if len(on_openmp) == 1:
        side, audit = on_openmp[0]
        warning = next((found for found in audit.findings if found.id == "openmp-oversubscription"), None)
        meaning = phrase(
            "compare_openmp" if warning else "compare_openmp_tamed",
            side=side,
            config=audit.build.config,
            busy=audit.threads.busy * audit.threads.processes,
            cpus=counted(audit.threads.allowed_cpus, "CPU"),
        )
        return meaning, warning.advice if warning else lasting_fix(situation_of(audit, rules))
    others = ", ".join(aspect for aspect in aspects if aspect in _BEAR_ON_SPEED)
    if {"config", "threading"} & set(aspects):
        return phrase("compare_kernels", a=a.build.threading, b=b.build.threading), phrase("compare_measure")
    return phrase("compare_same_but", others=others) if others else phrase("compare_same"), phrase(
        "compare_measure"
    )
