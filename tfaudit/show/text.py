"""A report for a terminal."""

from tfaudit.model.report import Comparison, Report
from tfaudit.model.rules import Rules
from tfaudit.show import tables
from tfaudit.show.audit import title, write_audit
from tfaudit.show.measurement import write_measured, write_tuning
from tfaudit.show.page import Page


def render_text(report: Report, rules: Rules, page: Page, verbose: bool) -> str:
    summarised = report.sweep or report.comparison or report.measured or report.tuning
    for audit in report.audits if verbose or not summarised else ():
        write_audit(page, audit, rules, verbose)
        page.gap()
    if report.sweep:
        if report.audits or report.errors:
            page.table(tables.install_rows(report, tables.BRIEF))
        page.gap()
        for line in tables.sweep_summary(report):
            page.paragraph(line)
    if report.comparison:
        _write_comparison(page, report, report.comparison)
    if report.measured:
        write_measured(page, report.measured, report.audits, rules)
    if report.tuning:
        write_tuning(page, report.tuning)
    return page.text()


def _write_comparison(page: Page, report: Report, comparison: Comparison) -> None:
    for side, audit in zip("AB", report.audits):
        modules = audit.facts.process.modules
        page.heading(f"{side}  {title(audit)}" + (f", from {audit.target}" if modules else ""))
    page.gap()
    if comparison.differences:
        page.table(tables.comparison_rows(comparison), cell_width=(page.width - 24) // 2)
    page.paragraph(f"The same: {', '.join(comparison.same) or 'nothing'}.")
    page.gap()
    for line in [comparison.meaning, *comparison.advice.split("\n")]:
        page.paragraph(line)
