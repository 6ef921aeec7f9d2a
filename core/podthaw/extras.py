"""Says which extra a program lacks, and the command that adds it to this very installation.

podthaw is on no package index, so the bare name `podthaw[mcp]` could fetch a stranger's package. Each command names the
source that podthaw was installed from, which installers record in direct_url.json (PEP 610).
"""

import json
import shlex
import sys
from importlib import metadata, util
from pathlib import Path
from urllib.parse import unquote, urlsplit

from podthaw.api.record import Json
from podthaw.errors import UnusableInput, first_line

# What each extra of pyproject.toml makes importable.
EXTRA_MODULES = {
    "sidecar": ("elftools", "kubernetes", "prometheus_client", "pynvml"),
    "operator": ("kopf", "kubernetes", "prometheus_client"),
    "oidc": ("certifi", "kubernetes"),
    "mcp": ("mcp",),
}


def _has_extra(extra: str) -> bool:
    return all(util.find_spec(module) for module in EXTRA_MODULES[extra])


def _source_arguments(origin: Json, extras: str) -> list[str] | None:
    """What to give the installer, or None if the source is unknown or has been deleted."""
    # {"url": "https://example.com/podthaw.git", "vcs_info": {"vcs": "git", "requested_revision": "v1", "commit_id": "…"}}
    # {"url": "file:///home/me/podthaw", "dir_info": {"editable": true}}
    if not (url := origin.get("url")):
        return None
    path = unquote(urlsplit(url).path)
    if url.startswith("file:") and not Path(path).exists():
        return None
    if origin.get("dir_info", {}).get("editable"):
        return ["--editable", f"{path}[{extras}]"]
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}"
        if revision := vcs.get("requested_revision"):
            url += f"@{revision}"
    if subdirectory := origin.get("subdirectory"):
        url += f"#subdirectory={subdirectory}"
    return [f"podthaw[{extras}] @ {url}"]


def _installer_command(installer: str) -> list[str]:
    if Path(sys.prefix, "uv-receipt.toml").exists():
        return ["uv", "tool", "install", "--force"]
    if Path(sys.prefix, "pipx_metadata.json").exists():
        return ["pipx", "install", "--force"]
    if installer == "uv":  # its environments have no pip
        return ["uv", "pip", "install", "--python", sys.executable]
    return [sys.executable, "-m", "pip", "install"]


def require_extra(extra: str, purpose: str = "this") -> None:
    """Raises UnusableInput with the command that installs the extra. Call it before importing what the extra brings."""
    if _has_extra(extra):
        return
    # uv tool and pipx replace the whole environment, so name the extras that it has, too.
    extras = ",".join(name for name in EXTRA_MODULES if name == extra or _has_extra(name))
    package = metadata.distribution("podthaw")
    command = _installer_command((package.read_text("INSTALLER") or "").strip())
    problem = f"{purpose} needs the extra {extra}, which is not installed"
    if source := _source_arguments(json.loads(package.read_text("direct_url.json") or "{}"), extras):
        raise UnusableInput(f"{problem}. Run: {shlex.join(command + source)}")
    raise UnusableInput(f"{problem}. In a clone of podthaw, run: {shlex.join([*command, f'.[{extras}]'])}")


def exit_without_extra(extra: str) -> None:
    """For a program that cannot even be imported without its extra, so that `program.run` never gets to report it."""
    try:
        require_extra(extra)
    except UnusableInput as error:
        print(f"{Path(sys.argv[0]).name}: {first_line(error)}", file=sys.stderr)
        sys.exit(2)
