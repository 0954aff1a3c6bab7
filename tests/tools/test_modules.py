"""module: targets and the output of `settings`, in the real tools and shells."""

import os
import subprocess

import pytest
from support import INSTALLS, MKL, STOCK, TFAUDIT, run, run_json, write

pytestmark = pytest.mark.tools

JOB = ("--cpus", 24, "--microarch", "haswell")


@pytest.fixture(params=["lmod", "environment_modules"])
def site(request, tmp_path):
    modules = {
        "all/TensorFlow/mkl": f"conflict TensorFlow\nprepend-path PYTHONPATH {MKL}\nsetenv KMP_BLOCKTIME 1",
        "all/TensorFlow/stock": f"conflict TensorFlow\nprepend-path PYTHONPATH {STOCK}",
        "all/Binary/1": f"setenv EBROOTTENSORFLOW {INSTALLS}/mkl-2.14",
        "all/Compiler/1": f"prepend-path MODULEPATH {tmp_path}/hierarchy",
        "hierarchy/Leaf/1": f"prepend-path PYTHONPATH {MKL}",
        "all/Broken/1": "no such command",
        "all/Empty/1": "setenv EMPTY 1",
    }
    for name, body in modules.items():
        write(tmp_path / name, f"#%Module\n{body}\n")
    return {**request.getfixturevalue(request.param), "MODULEPATH": str(tmp_path / "all")}


def in_shell(env, script):
    prelude = 'module() { eval "$("${LMOD_CMD:-$MODULES_CMD}" bash "$@")"; }; '
    return subprocess.run(
        ["bash", "-c", prelude + script], env={**os.environ, **env}, capture_output=True, text=True
    )


def test_a_module_is_audited_with_its_variables_named(site):
    env = {**site, "OMP_NUM_THREADS": "1"}
    (audit,) = run_json("module:Empty,TensorFlow/mkl", *JOB, "--clean-env", env=env)["audits"]
    assert (audit["path"], audit["threads"]["busy"]) == (str(MKL), 48)
    assert audit["facts"]["job"]["variables"] == [
        {"name": "KMP_BLOCKTIME", "value": "1", "source": "module TensorFlow/mkl"}
    ]
    assert audit["facts"]["process"]["modules"] == ["Empty/1", "TensorFlow/mkl"]
    assert run("module:TensorFlow/mkl", *JOB, env=env).returncode == 0


def test_a_module_that_only_names_its_root(site):
    assert run_json("module:Binary", env=site)["audits"][0]["version"] == "2.14.0"


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("Nothing", "Nothing did not load"),
        ("TensorFlow/stock,Nothing", "Nothing did not load"),
        ("Broken,TensorFlow/stock", "Broken did not load"),
        ("Leaf", "Leaf did not load"),
        ("Empty", "finds no TensorFlow"),
        ("--help", "expected the names"),
        ("$(touch${IFS}x)", "did not load"),
    ],
)
def test_a_failed_or_partial_load_is_exit_3(site, names, cause, tmp_path):
    done = run(f"module:{names}", env=site, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (3, "")
    assert cause in done.stderr
    assert "gave no reason" not in done.stderr
    assert not (tmp_path / "x").exists()


def test_a_hierarchy_loads_in_order_or_on_top_of_what_is_loaded(site):
    assert run("module:Compiler,Leaf", *JOB, env=site).returncode == 1
    assert (
        in_shell(site, f"module load Compiler; {TFAUDIT} module:Leaf --keep-modules --cpus 24").returncode
        == 1
    )


def test_another_loaded_version_does_not_get_in_the_way(site):
    done = in_shell(site, f"module load TensorFlow/mkl; {TFAUDIT} module:TensorFlow/stock --cpus 24")
    assert (done.returncode, "KMP_BLOCKTIME" in done.stdout) == (0, False)


def test_compare_pip_with_a_module(site):
    done = run("compare", STOCK, "module:TensorFlow/mkl", *JOB, env=site)
    assert (done.returncode, "from module:TensorFlow/mkl" in done.stdout) == (1, True)


def test_probe_runs_inside_the_module(site):
    assert run("probe", "--module", "Empty", "--", "sh", "-c", "echo $EMPTY", env=site).stdout.startswith(
        "1\n"
    )


@pytest.mark.parametrize(
    ("tool", "form"), [("lmod", "lmod"), ("lmod", "tcl"), ("environment_modules", "tcl")]
)
def test_footers_yield_to_the_user_and_undo_themselves(request, tmp_path, tool, form):
    head = (
        f'prepend_path("PYTHONPATH", "{MKL}")'
        if form == "lmod"
        else f"#%Module\nprepend-path PYTHONPATH {MKL}"
    )
    write(
        tmp_path / "all/TF" / ("1.lua" if form == "lmod" else "1"),
        f"{head}\n{run('settings', MKL, '--format', form).stdout}",
    )
    env = {**request.getfixturevalue(tool), "MODULEPATH": str(tmp_path / "all")}
    show = 'echo "${OMP_NUM_THREADS-unset}";'
    for script, shown in {
        f"module load TF; {show} module unload TF; {show} env | grep TFAUDIT_SET": ["1", "unset"],
        f"export OMP_NUM_THREADS=8; module load TF; {show} module unload TF; {show}": ["8", "8"],
        f"module load TF; export OMP_NUM_THREADS=4; module unload TF; {show}": ["4"],
    }.items():
        assert in_shell(env, script).stdout.split() == shown
    assert run("module:TF", "--cpus", 128, "--microarch", "zen2", env=env).returncode == 0


@pytest.mark.parametrize(("shell", "form"), [("dash", "sh"), ("bash", "sh"), ("zsh", "sh"), ("tcsh", "csh")])
def test_settings_in_real_shells(shell, form):
    job = f"{MKL} --cpus 24 --processes 3 --microarch haswell"
    script = f"eval `{TFAUDIT} settings {job} --format {form}`\n{TFAUDIT} {job}"
    done = subprocess.run([shell, "-c", script], capture_output=True, text=True)
    assert (done.returncode, "TF_NUM_INTRAOP_THREADS=8" in done.stdout) == (0, True)
