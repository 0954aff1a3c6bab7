"""What users made with version 1 keeps working. The files in tests/frozen are never edited."""

import json
import subprocess
import sys

import jsonschema
import schema
from support import MKL, ROOT, STOCK, audit, finding, report

FROZEN = ROOT / "tests/frozen"


def assert_holds_all(new, old):
    """Later releases may add fields, but not drop or change any."""
    if isinstance(old, dict):
        for key in old:
            assert_holds_all(new[key], old[key])
    elif isinstance(old, list):
        assert len(new) == len(old)
        for pair in zip(new, old):
            assert_holds_all(*pair)
    else:
        assert new == old


def test_a_version_1_report_opens_whole():
    old = json.loads((FROZEN / "report-v1.json").read_text())
    jsonschema.validate(old, json.loads(schema.PATH.read_text()))
    new = report(FROZEN / "report-v1.json", cpus=None, microarch=None).to_dict()
    assert new["errors"] == old["errors"]
    (before,), (after,) = old["audits"], new["audits"]
    assert before.keys() <= after.keys()
    assert_holds_all(after["facts"], before["facts"])
    assert (after["build"]["config"], after["threads"]["inter_op"], after["threads"]["busy"]) == (
        "mkl",
        4,
        64,
    )
    assert {each["id"] for each in before["findings"]} <= {each["id"] for each in after["findings"]}


def test_version_1_site_rules_still_apply():
    rules = FROZEN / "rules-v1"
    result = audit(MKL, rules=rules, inter_op=2, env={"OMP_NUM_THREADS": "18", "SITE_THREADS": "4"})
    retired = finding(result, "openmp-build")
    assert (retired.severity, retired.message) == ("error", "OpenMP builds are retired here")
    assert retired.advice == "Load TensorFlow==2.6.0 from the site's modules instead of intel_tensorflow."
    assert not finding(result, "openmp-oversubscription")
    assert "OMP_NUM_THREADS" in finding(result, "ineffective-variable").message
    assert audit("power9-2.6", rules=rules).build.rule == "site"


def test_a_version_1_program_still_runs():
    output = subprocess.check_output([sys.executable, FROZEN / "program_v1.py", MKL, STOCK], text=True)
    assert output.splitlines() == [
        "mkl-2.6 2.6.0 mkl openmp x86_64 avx",
        "24 24 2 24 24 48",
        "[(True, 'libtensorflow_framework.so.2')]",
        "['unexpected-build', 'openmp-oversubscription']",
        "stock-2.6 2.6.0 none threadpool x86_64 avx",
        "24 24 24 24 None 24",
        "[(False, 'libtensorflow_framework.so.2')]",
        "[]",
        "1 ['/nowhere']",
        "3 0",
        "refused by tfaudit True",
    ]
