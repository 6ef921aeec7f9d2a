"""Install a named set of programs from conda-forge, once, and print the folder that holds them."""

import asyncio
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

KUBERNETES = "1.34.3"
SETS = {
    "cluster": [f"kubernetes-server={KUBERNETES}", f"kubernetes-client={KUBERNETES}", "etcd"],
    "node": [f"kubernetes-node={KUBERNETES}"],
    "checks": ["kubernetes-helm", "prometheus", "actionlint"],
    "kind": ["kubernetes-kind"],
}
CACHE = Path(os.environ.get("PODTHAW_CACHE", Path.home() / ".cache" / "podthaw"))


async def install_with_rattler(specs: list[str], prefix: Path) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, target_prefix=prefix, show_progress=False)


def ensure(name: str) -> Path:
    specs, prefix = SETS[name], CACHE / "tools" / name
    stamp = prefix / "installed"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # parallel test workers ask at once
        if not stamp.exists() or stamp.read_text() != " ".join(specs):
            print(f"Installing {', '.join(specs)} (once)", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            if shutil.which("micromamba"):
                command = ["micromamba", "create", "-qy", "-p", str(prefix), "-c", "conda-forge", *specs]
                subprocess.run(command, check=True, stdout=sys.stderr)
            else:
                asyncio.run(install_with_rattler(specs, prefix))
            stamp.write_text(" ".join(specs))
    return prefix / "bin"


if __name__ == "__main__":
    try:
        print(":".join(str(ensure(name)) for name in sys.argv[1:]), flush=True)
    except Exception as error:
        sys.exit(f"Cannot install from conda-forge: {error}")
    os._exit(0)  # rattler's threads can crash the interpreter as it shuts down
