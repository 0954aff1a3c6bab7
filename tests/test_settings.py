"""`tfaudit settings`. tests/tools runs its output in the other shells and in the module tools."""

import json
import re
import subprocess

import pytest
from support import INSTALLS, MKL, STOCK, TFAUDIT


def test_sh_settings_clear_the_warnings_in_a_real_shell():
    job = f"{INSTALLS}/mkl-2.14 --cpus 2x14x2 --processes 4 --microarch haswell"
    audit = f"{TFAUDIT} {job}"
    script = f"export KMP_AFFINITY=compact; ! {audit} && eval $({TFAUDIT} settings {job}) && {audit}"
    assert subprocess.run(["sh", "-c", script], capture_output=True).returncode == 0


def test_a_stock_build_gets_its_share_and_no_openmp_variable(cli):
    result = cli("settings", INSTALLS / "stock-2.20", "--cpus", 64, "--processes", 8)
    assert result.out.split()[1::2] == [
        "TF_NUM_INTRAOP_THREADS=8",
        "TF_NUM_INTEROP_THREADS=8",
        "OPENBLAS_NUM_THREADS=8",
    ]


def test_pools_shrink_to_fit_a_thread_limit(cli):
    chosen = json.loads(cli("settings", STOCK, "--cpus", 64, "--thread-limit", 40, "--format", "json").out)
    assert chosen["for_this_job"]["TF_NUM_INTRAOP_THREADS"] == "16"


@pytest.mark.parametrize("form", ["lmod", "tcl", "easyconfig"])
def test_footers_hold_no_cpu_count(cli, form):
    (footer,) = {cli("settings", MKL, "--cpus", cpus, "--format", form).out for cpus in (3, 96)}
    assert set(re.findall(r"\b\d+\b", footer)) == {"1"}
    assert "setenv" not in cli("settings", STOCK, "--format", form).out


def test_what_variables_cannot_fix_is_said(cli):
    assert "still pools-exceed-allocation" in cli("settings", STOCK, "--cpus", 4, "--intra-op", 64).err


@pytest.mark.parametrize("target", ["/nowhere", INSTALLS / "contradictory"])
def test_no_settings_without_a_verdict(cli, target):
    result = cli("settings", target)
    assert (result.status, result.out) == (3, "")
