"""What a program says when its extra is missing. test_installing.py runs such commands with the real installers."""

import json
import re
import sys
import tomllib
from importlib import metadata

import click
import pytest

from podthaw import extras
from podthaw.program import run
from tests.support.kube import TOP

PROJECT = tomllib.loads((TOP / "pyproject.toml").read_text())["project"]
GIT = {"url": "https://example.test/podthaw.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
SSH = {"url": "ssh://git@example.test/podthaw.git", "vcs_info": {"vcs": "git", "requested_revision": "v1"}}


@pytest.fixture
def advice(tmp_path, monkeypatch, capsys):
    """What follows the complaint that mcp is missing, in an installation that has the extra operator."""

    def ask(origin, installer="pip", marker="pyvenv.cfg"):
        (tmp_path / marker).touch()
        (tmp_path / "INSTALLER").write_text(f"{installer}\n")
        if origin:
            (tmp_path / "direct_url.json").write_text(json.dumps(origin))
        monkeypatch.setattr(metadata, "distribution", lambda _: metadata.PathDistribution(tmp_path))
        monkeypatch.setattr(extras, "EXTRA_MODULES", {"sidecar": ["absent"], "operator": ["json"], "mcp": ["absent"]})
        monkeypatch.setattr(sys, "prefix", str(tmp_path))
        monkeypatch.setattr(sys, "executable", "/my env/python")
        monkeypatch.setattr(sys, "argv", ["podthaw"])
        assert run(click.Command("mcp", callback=lambda: extras.require_extra("mcp"))) == 2
        [line] = capsys.readouterr().err.splitlines()
        return line.removeprefix("podthaw: this needs the extra mcp, which is not installed. ")

    return ask


@pytest.mark.parametrize(
    ("installer", "marker", "command"),
    [
        ("uv", "uv-receipt.toml", "uv tool install --force"),
        ("pip", "pipx_metadata.json", "pipx install --force"),
        ("uv", "pipx_metadata.json", "pipx install --force"),
        ("uv", "pyvenv.cfg", "uv pip install --python '/my env/python'"),
        ("pip", "pyvenv.cfg", "'/my env/python' -m pip install"),
    ],
)
def test_the_command_fits_the_installer_and_keeps_the_other_extras(advice, installer, marker, command):
    expected = f"Run: {command} 'podthaw[operator,mcp] @ git+https://example.test/podthaw.git'"
    assert advice(GIT, installer, marker) == expected


@pytest.mark.parametrize(
    ("origin", "ending"),
    [
        (SSH, " @ git+ssh://git@example.test/podthaw.git@v1'"),
        (GIT | {"subdirectory": "tools"}, " @ git+https://example.test/podthaw.git#subdirectory=tools'"),
        ({"url": "https://example.test/p.whl", "archive_info": {}}, " @ https://example.test/p.whl'"),
        ({"url": TOP.as_uri(), "dir_info": {}}, f" @ {TOP.as_uri()}'"),
        ({"url": TOP.as_uri(), "dir_info": {"editable": True}}, f" --editable '{TOP}[operator,mcp]'"),
    ],
)
def test_the_command_names_the_source(advice, origin, ending):
    assert advice(origin).endswith(ending)


@pytest.mark.parametrize("origin", [None, {"url": "file:///deleted/podthaw.whl", "archive_info": {}}])
def test_with_no_source_it_never_names_the_package(advice, origin):
    assert advice(origin) == "In a clone of podthaw, run: '/my env/python' -m pip install '.[operator,mcp]'"


def names(requirements):
    return {re.match(r"[\w.-]+", line)[0].lower().replace("_", "-") for line in requirements if line[:1].isalpha()}


def test_each_extra_is_checked_by_the_modules_that_it_brings():
    packages = metadata.packages_distributions()
    for extra, modules in extras.EXTRA_MODULES.items():
        declared = names(PROJECT["optional-dependencies"][extra]) - {"py-spy"}  # a program, and only for Linux
        assert names(packages[module][0] for module in modules) == declared


def test_each_lock_has_what_its_users_need_and_names_no_host():
    texts = [(TOP / f"requirements{kind}.lock").read_text() for kind in ("-cli", "", "-dev")]
    cli, image, dev = (names(text.splitlines()) for text in texts)
    optional = {extra: names(requirements) for extra, requirements in PROJECT["optional-dependencies"].items()}
    cluster = optional["sidecar"] | optional["operator"]
    assert names(PROJECT["dependencies"]) <= cli and not cli & cluster, "run make lock"
    assert cli | cluster <= image and "mcp" not in image, "run make lock"
    assert image | optional["mcp"] | optional["dev"] <= dev, "run make lock"
    assert not any("://" in text for text in texts)
