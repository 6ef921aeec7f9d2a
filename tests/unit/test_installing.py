"""The ways to get the command, each with the real installer, and used from outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import yaml

from podthaw.program import version
from podthaw_cli.main import podthaw
from scripts import tools
from scripts.krew.package import package
from tests.support.kube import TOP

pytestmark = pytest.mark.slow

SHOP, NODE = TOP / "docs/examples/shop.tar.gz", TOP / "docs/examples/node1.tar.gz"
COMMIT_ALL = "git init -q && git add . && git -c user.name=test -c user.email=test@example.test commit -qm test"
PACK_A_VISIT = "from podthaw_cli.visit.payload import pack; pack(bytes())"
IMPORT_EVERY_MODULE = """
import importlib, pkgutil, podthaw, podthaw_cli
for package in (podthaw, podthaw_cli):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if not module.name.startswith("podthaw_cli.mcp."):
            importlib.import_module(module.name)
"""
EXPIRED_OIDC = """
current-context: c
contexts: [{name: c, context: {cluster: c, user: c}}]
clusters: [{name: c, cluster: {server: "https://127.0.0.1:1"}}]
users: [{name: c, user: {auth-provider: {name: oidc, config: {id-token: e30.eyJleHAiOjF9.c2ln, refresh-token: r}}}}]
"""


class Laptop:
    """A shell that has kubectl, the system's programs and the given tools, and installs into a folder of its own."""

    def __init__(self, folder, *tool_sets):
        self.folder = folder
        path = [folder / "bin", "/usr/bin", "/bin", *map(tools.ensure, ("cluster", *tool_sets))]
        self.environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | {
            "PATH": os.pathsep.join(map(str, path)),
            "KUBECONFIG": os.devnull,
            "KREW_ROOT": str(folder),
            "KREW_NO_UPGRADE_CHECK": "1",
            "PIPX_HOME": str(folder / "tools"),
            "PIPX_BIN_DIR": str(folder / "bin"),
            "PIPX_DEFAULT_PYTHON": "/usr/bin/python3",
            "UV_TOOL_DIR": str(folder / "tools"),
            "UV_TOOL_BIN_DIR": str(folder / "bin"),
            "UV_PYTHON": "/usr/bin/python3",
        }

    def run(self, command, status=0, **variables):
        environment = self.environment | variables
        result = subprocess.run(command, shell=True, cwd=self.folder, env=environment, capture_output=True, text=True)
        assert result.returncode == status, f"{command}\n{result.stdout}{result.stderr}"
        return result

    def follow_advice(self, command):
        """Runs what the command says to run for its missing extra."""
        [line] = self.run(command, status=2).stderr.splitlines()
        self.run(line.split(" Run: ")[1])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository with the working tree's code."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("core", "cli", "sidecar", "operator"):
        shutil.copytree(TOP / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(TOP / name, folder)
    subprocess.run(COMMIT_ALL, shell=True, cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, source], check=True)
    return next(folder.glob("*.whl"))


def test_no_extra_makes_an_installer_look_podthaw_up_by_name(wheel):
    lines = zipfile.ZipFile(wheel).read(f"podthaw-{version()}.dist-info/METADATA").decode().splitlines()
    assert "Requires-Dist: kopf>=1.45; extra == 'cluster'" in lines
    assert not [line for line in lines if line.startswith("Requires-Dist: podthaw")]


@pytest.mark.parametrize("installer", ["uv tool", "pipx"])
def test_the_command_needs_no_extra_and_the_other_programs_say_how_to_get_theirs(installer, source, tmp_path):
    laptop = Laptop(tmp_path, "installers")
    laptop.run(f"{installer} install git+file://localhost{source}")  # Debian's pipx wants a host in the URL
    assert "SecretNotFound" in laptop.run(f"kubectl podthaw why --from {SHOP}").stdout
    assert "NAMESPACE" in laptop.run(f"podthaw top --from {NODE}").stdout
    laptop.run(f"podthaw capture --from {NODE} copy.tar.gz")
    for command in podthaw.commands:
        laptop.run(f"podthaw {command} --help")
    python = (tmp_path / "bin/podthaw").resolve().with_name("python")
    laptop.run(f"{python} -c '{IMPORT_EVERY_MODULE}' && {python} -c '{PACK_A_VISIT}'")

    laptop.run(f"{python} -c 'import kubernetes'", status=1)
    (tmp_path / "config").write_text(EXPIRED_OIDC)
    laptop.follow_advice("podthaw why --kubeconfig config")
    laptop.run(f"{python} -c 'import kubernetes'")

    laptop.follow_advice("podthaw-sidecar --version")
    laptop.follow_advice("podthaw-operator --version")
    for program in ("podthaw-sidecar", "podthaw-operator"):
        assert version() in laptop.run(f"{program} --version").stdout


@pytest.fixture
def krew(wheel, tmp_path):
    manifest, archive = package(wheel, "https://example.test/podthaw")
    laptop = Laptop(tmp_path, "krew")
    return laptop, manifest, f"kubectl krew install --manifest {manifest} --archive {archive}"


def test_krew(krew, tmp_path):
    laptop, manifest, install = krew
    # An empty index in place of krew's own, without which it uninstalls nothing.
    laptop.run(f"mkdir -p empty/plugins && cd empty && touch plugins/.keep && {COMMIT_ALL}")
    laptop.run("kubectl krew update", KREW_DEFAULT_INDEX_URI=str(tmp_path / "empty"))
    laptop.run(install)
    caveats = yaml.safe_load(manifest.read_text())["spec"]["caveats"].splitlines()
    laptop.run(" && ".join(line for line in caveats if line.startswith(("  cd ", "  ln "))))
    assert laptop.run("kubectl_complete-podthaw wh").stderr == ""  # and it sets nothing up

    no_python = laptop.run(f"{sys.executable} bin/kubectl-podthaw", status=2, PATH="/nowhere")
    assert "found no Python 3.11 or later" in no_python.stderr
    offline = laptop.run("kubectl podthaw --version", status=2, PIP_NO_INDEX="1")
    assert offline.stdout == "" and "The next run tries again" in offline.stderr

    # Two first runs at once share one setup, which leaves their input and output alone.
    why = f"kubectl podthaw why --from - <{SHOP}"
    assert laptop.run(f"{why} >first & {why} >second; wait").stderr.count("Setting up") == 1
    answer = laptop.run(why, PIP_NO_INDEX="1")
    assert "SecretNotFound" in answer.stdout and "Setting up" not in answer.stderr
    assert (tmp_path / "first").read_text() == (tmp_path / "second").read_text() == answer.stdout

    assert laptop.run("kubectl podthaw --help").stdout.startswith("Usage: kubectl podthaw ")
    assert laptop.run("podthaw --help").stdout.startswith("Usage: podthaw ")
    assert laptop.run("kubectl __complete podthaw wh").stdout.split() == ["why", ":4"]
    laptop.run(f"store/podthaw/*/venv/bin/python -c '{PACK_A_VISIT}'")
    laptop.run("store/podthaw/*/venv/bin/python -c 'import podthaw.kube.client'")
    assert not list(tmp_path.glob("store/podthaw/*/venv/lib/*/site-packages/kubernetes"))
    laptop.follow_advice("kubectl podthaw mcp </dev/null")
    laptop.run("store/podthaw/*/venv/bin/python -c 'import podthaw_cli.mcp.server'")

    laptop.run("kubectl krew uninstall podthaw")
    assert list((tmp_path / "store").iterdir()) == []
    laptop.run("kubectl podthaw --version", status=1)


@pytest.mark.parametrize(
    ("system", "status"),
    [("linux/arm64", 0), ("darwin/amd64", 0), ("darwin/arm64", 0), ("windows/amd64", 1)],
)
def test_krew_chooses_by_platform(krew, system, status):
    laptop, _, install = krew
    name, architecture = system.split("/")
    laptop.run(install, status, KREW_OS=name, KREW_ARCH=architecture)
    assert (laptop.folder / "bin/kubectl-podthaw").exists() == (status == 0)
