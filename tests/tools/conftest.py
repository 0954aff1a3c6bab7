"""These tests fail, and do not skip, without their programs. .ci/run shows how to install them."""

import os

import pytest

LMOD = "/usr/share/lmod/lmod/libexec/lmod"


@pytest.fixture
def lmod(tmp_path):
    return {"LMOD_CMD": LMOD, "HOME": str(tmp_path), "LMOD_IGNORE_CACHE": "1"}


@pytest.fixture
def environment_modules(tmp_path):
    """Debian cannot install it beside Lmod, so ENVIRONMENT_MODULES names the unpacked package."""
    wrapper = tmp_path / "modulecmd"
    script = f"{os.environ['ENVIRONMENT_MODULES']}/usr/lib/x86_64-linux-gnu/modulecmd.tcl"
    wrapper.write_text(f'#!/bin/sh\nexec /usr/bin/tclsh {script} "$@"\n')
    wrapper.chmod(0o755)
    return {"MODULES_CMD": str(wrapper), "HOME": str(tmp_path)}
