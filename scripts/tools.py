"""Install a named set of programs from conda-forge, once, and print the folder that holds them."""

import asyncio
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

KUBERNETES = "1.34.3"
SETS = {
    "cluster": [f"kubernetes-server={KUBERNETES}", f"kubernetes-client={KUBERNETES}", "etcd"],
    "node": [f"kubernetes-node={KUBERNETES}"],
    "checks": ["kubernetes-helm=4", "prometheus", "actionlint"],
    "alertmanager": [],
    "helm3": ["kubernetes-helm=3"],
    "krew": ["kubectl-krew"],
    "installers": ["uv", "pipx"],
    "k9s": ["k9s=0.50.18", "tmux"],
    "kind": ["kubernetes-kind=0.31.0"],  # kind-config.yaml names the node image that goes with it
    # What the node tests inspect.
    "python": ["python=3.13"],
    "go": ["go-nocgo"],
    "java": ["openjdk=21"],
    "nodejs": ["nodejs=22"],
}
# What conda-forge lacks, by set: the program, and the Debian packages that may hold it.
FROM_DEBIAN = {
    "checks": ("promtool", ("promtool", "prometheus")),
    "alertmanager": ("prometheus-alertmanager", ("prometheus-alertmanager",)),
}
_TEMPLATES = "usr/share/prometheus/alertmanager"
CACHE = Path(os.environ.get("PODTHAW_CACHE", Path.home() / ".cache" / "podthaw"))


async def install_with_rattler(specs: list[str], prefix: Path) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, target_prefix=prefix, show_progress=False)


def _relocate_templates(unpacked: Path, program: Path) -> None:
    """Debian's Alertmanager has no flag for its templates' path. This copy finds them when it is run in its own folder."""
    shutil.copytree(unpacked / _TEMPLATES, program.parent / _TEMPLATES)
    relative = _TEMPLATES.replace("/", "//", 1)  # as long as the absolute path
    program.write_bytes(program.read_bytes().replace(f"/{_TEMPLATES}".encode(), relative.encode()))


def add_from_debian(folder: Path, program: str, packages: tuple[str, ...]) -> None:
    """Debian's package is only unpacked, since installing it starts a server."""
    folder.mkdir(parents=True, exist_ok=True)
    if found := shutil.which(program):
        shutil.copy(found, folder)
        return
    if not shutil.which("apt-get"):
        raise RuntimeError(f"{program} is missing: put it on the PATH")
    if os.geteuid() == 0:
        subprocess.run(["apt-get", "update", "-qq"], capture_output=True, check=False)
    with tempfile.TemporaryDirectory() as scratch:
        for package in packages:
            if subprocess.run(["apt-get", "download", package], cwd=scratch, capture_output=True).returncode == 0:
                subprocess.run(["dpkg-deb", "--extract", next(Path(scratch).glob("*.deb")), scratch], check=True)
                shutil.copy(Path(scratch, "usr/bin", program), folder)
                if Path(scratch, _TEMPLATES).is_dir():
                    _relocate_templates(Path(scratch), folder / program)
                return
    raise RuntimeError(f"{program} is missing: put it on the PATH, or run apt-get update")


def ensure(name: str) -> Path:
    specs, prefix = SETS[name], CACHE / "tools" / name
    stamp = prefix / "installed"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # parallel test workers ask at once
        if not stamp.exists() or stamp.read_text() != " ".join(specs):
            print(f"Installing {', '.join(specs) or name} (once)", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            if specs and shutil.which("micromamba"):
                command = ["micromamba", "create", "-qy", "-p", str(prefix), "-c", "conda-forge", *specs]
                subprocess.run(command, check=True, stdout=sys.stderr)
            elif specs:
                asyncio.run(install_with_rattler(specs, prefix))
            if name in FROM_DEBIAN:
                add_from_debian(prefix / "bin", *FROM_DEBIAN[name])
            stamp.write_text(" ".join(specs))
    return prefix / "bin"


if __name__ == "__main__":
    try:
        print(":".join(str(ensure(name)) for name in sys.argv[1:]), flush=True)
    except Exception as error:
        sys.exit(f"Cannot install the test programs: {error}")
    os._exit(0)  # rattler's threads can crash the interpreter as it shuts down
