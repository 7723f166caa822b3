"""lenscheck among other people's things: their pytest run, their checkout's version, their operating system."""

import os
import socket
import subprocess
import sys
import urllib.request

import pytest
import tomlkit
from packaging.requirements import Requirement

from conftest import ROOT, environment
from harness.engine.pool import prepare_for_forking


@pytest.mark.slow
def test_the_documented_pytest_line_runs_on_a_remote_worker_without_a_clone(run, tmp_path):
    (line,) = [line for line in (ROOT / "docs" / "running.md").read_text().splitlines() if line.startswith("pytest -p")]
    elsewhere = tmp_path / "other-host"
    elsewhere.mkdir()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = ["--property=builds", "--profile=smoke", "--json=report.json", "--dist=load", f"--tx=socket={address}"]
    command = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
    with subprocess.Popen(command, cwd=elsewhere, env=environment(), stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            done = run("-m", *line.split(), *options, "-v")
        finally:
            server.kill()
    assert (done.status, done.result("GraniteForCausalLM", "builds")["examples"] > 0) == (0, True)
    assert "lenscheck::test_builds[GraniteForCausalLM]" in done.text


def test_it_installs_beside_a_checkout_and_transformerlens_locked_versions():
    locked = {"transformer-lens": "0.0.0", "transformers": "5.13.0", "pytest": "8.4.1", "pytest-xdist": "3.8.0"}
    locked |= {"black": "23.12.1", "isort": "5.8.0", "numpy": "1.26.4", "torch": "2.11.0"}
    project = tomlkit.parse((ROOT / "pyproject.toml").read_text())["project"]
    wanted = {requirement.name: requirement.specifier for requirement in map(Requirement, project["dependencies"])}
    assert [name for name, version in locked.items() if version not in wanted[name]] == []


def test_on_macos_the_blas_is_kept_off_the_systems_thread_pool(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sys, "platform", "darwin")
    prepare_for_forking()
    assert os.environ["VECLIB_MAXIMUM_THREADS"] == "1"


def test_a_forked_case_asks_for_neither_metal_nor_the_systems_proxies(check, monkeypatch):
    """On macOS both are frameworks that may not be used after a fork. The plan boots a checkpoint too."""
    import torch

    parent = os.getpid()
    for owner, name in ((torch._C, "_mps_is_available"), (urllib.request, "getproxies_environment")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda original=original: original() if os.getpid() == parent else os.abort())
    assert check("LlamaForCausalLM", "builds")["builds"].status == "passed"
