"""Packs a wheel into the archive that krew installs, and writes the manifest that names it, both beside the wheel."""

import argparse
import hashlib
import tarfile
from pathlib import Path
from string import Template

HERE = Path(__file__).resolve().parent


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mode = 0o755 if member.name == "kubectl-podthaw" else 0o644
    return member


def package(wheel: Path, repository: str) -> tuple[Path, Path]:
    """Returns the manifest and the archive. The manifest expects the archive in the repository's release."""
    version = wheel.name.split("-")[1]  # podthaw-0.1.0-py3-none-any.whl
    archive = wheel.with_name(f"kubectl-podthaw-{version}.tar.gz")
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(HERE / "launcher.py", "kubectl-podthaw", filter=_without_owner)
        for path in (wheel, HERE.parents[1] / "requirements-cli.lock"):
            tar.add(path, path.name, filter=_without_owner)
    text = Template((HERE / "podthaw.template.yaml").read_text()).substitute(
        version=version,
        homepage=repository,
        uri=f"{repository}/releases/download/v{version}/{archive.name}",
        sha256=hashlib.sha256(archive.read_bytes()).hexdigest(),
    )
    manifest = wheel.with_name("podthaw.yaml")  # krew's indexes name a manifest after its plugin
    manifest.write_text(text)
    return manifest, archive


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("repository", help="the web address of the repository, whose releases hold the archive")
    arguments = parser.parse_args()
    if not arguments.wheel.is_file() or not arguments.wheel.match("podthaw-*.whl"):
        parser.error(f"{arguments.wheel} is no wheel of podthaw: python -m build --wheel makes one")
    print(*package(arguments.wheel, arguments.repository.rstrip("/")), sep="\n")
