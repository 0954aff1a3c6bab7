"""Real MPI launchers, and Debian's BLAS libraries."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from support import STOCK, TFAUDIT, audit, copy, give_numpy

pytestmark = pytest.mark.tools

OPEN_MPI = "mpirun.openmpi --allow-run-as-root --oversubscribe --mca btl self --mca oob_tcp_if_include lo"


@pytest.mark.parametrize(
    ("launcher", "sharing"),
    [
        (f"{OPEN_MPI} --bind-to none", 2),
        (f"{OPEN_MPI} --map-by hwthread --bind-to hwthread", 1),
        (f"taskset -c {min(os.sched_getaffinity(0))} {OPEN_MPI} --bind-to none", 2),
        ("mpirun.mpich -hosts localhost", 2),
        ("mpirun.mpich -hosts localhost -bind-to hwthread", 1),
    ],
)
def test_ranks(launcher, sharing, tmp_path):
    rank = f"{TFAUDIT} {STOCK} --format json > {tmp_path}/$$.json; true"
    subprocess.run([*launcher.split(), "-n", "2", "sh", "-c", rank], check=True, timeout=120)
    found = [
        json.loads(path.read_text())["audits"][0]["threads"]["processes"] for path in tmp_path.glob("*.json")
    ]
    assert found == [sharing] * 2


@pytest.mark.parametrize(
    ("folder", "name", "threading"),
    [
        ("openblas-pthread", "OpenBLAS", "pthreads"),
        ("openblas-openmp", "OpenBLAS", "openmp"),
        ("blis-pthread", "BLIS", "pthreads"),
    ],
)
def test_debians_blas(tmp_path, folder, name, threading):
    site, home = (
        give_numpy(copy("stock-2.6", tmp_path), "libreference.so"),
        Path("/usr/lib/x86_64-linux-gnu", folder),
    )
    (site / "numpy.libs/libblas.so.3").unlink()
    process = audit(site, env={"LD_LIBRARY_PATH": str(home)}).facts.process
    assert (process.blas.name, process.blas.threading) == (name, threading)
    assert [each.family for each in process.runtimes] == ["gnu"] * (threading == "openmp")
