"""A program written against version 1 of the Python API. Never edit it: every later release must run it."""

import json
import sys
from pathlib import Path

import tfaudit

openmp, stock = sys.argv[1:]
report = tfaudit.audit(
    Path(openmp),
    stock,
    "/nowhere",
    cpus="2x6x2",
    processes=1,
    inter_op=None,
    intra_op=None,
    thread_limit=4096,
    env={"KMP_BLOCKTIME": "1"},
    clean_env=True,
    keep_modules=False,
    microarch="sandybridge",
    expect=["threadpool", "eigen"],
    ignore=["smt-threads"],
    only=(),
    recursive=False,
    rules=None,
)
assert isinstance(report, tfaudit.Report)
assert json.loads(report.to_json()) == report.to_dict()
for audit in report.audits:
    build, threads = audit.build, audit.threads
    print(Path(audit.path).name, audit.version, build.config, build.threading, build.arch, build.isa[-1])
    print(
        threads.cpus,
        threads.allowed_cpus,
        threads.inter_op,
        threads.intra_op,
        threads.openmp_team,
        threads.busy,
    )
    print([(each.found, Path(each.file).name) for each in build.evidence if each.marker == "TF_DISABLE_MKL"])
    print([each.id for each in audit.findings if each.severity != "note" and each.message and each.advice])
print(report.schema_version, [each.target for each in report.errors if each.message])
print(report.exit_status(), tfaudit.audit(openmp, cpus=8, microarch="zen2").exit_status("error"))
try:
    tfaudit.audit(stock, cpus=0)
except tfaudit.UsageError:
    print("refused by", tfaudit.__name__, bool(tfaudit.__version__))
