"""The command podthaw-sidecar: starts the sampler, its HTTP port and, in a cluster, the Agent."""

import gc
import os
import signal
import sys
import threading
import time
from pathlib import Path

import click

from podthaw.api.record import CPU_WEIGHT_VARIABLE, HISTORY_VARIABLE, POD_UID_VARIABLE, SIDECAR_PORT
from podthaw.errors import UnusableInput
from podthaw.memory import collect_regularly, refuse_huge_pages
from podthaw.node.discovery import CGROUP_ROOT
from podthaw.program import configure_logging, run
from podthaw.serving import Endpoints, is_loopback, serve
from podthaw_sidecar.gpu.reader import GpuReader
from podthaw_sidecar.publish.metrics import Exposition
from podthaw_sidecar.sampler.loop import Sampler, clock
from podthaw_sidecar.sampler.node import NodeReader

_ALLOCATIONS_PER_COLLECTION = 5000  # fewer, and each round of reads would set off collections that find nothing
_STALLED_SECONDS = 120


def _address(listen: str | None, standalone: bool, unauthenticated: bool) -> str:
    """With no cluster there is nobody to check a token, so the port stays on loopback unless the user opens it."""
    if unauthenticated and not standalone:
        raise UnusableInput(
            "--unauthenticated goes with --standalone. In a cluster, set metrics.unauthenticated in the PodthawConfig"
        )
    if listen is None:
        return f"127.0.0.1:{SIDECAR_PORT}" if standalone and not unauthenticated else f":{SIDECAR_PORT}"
    if standalone and not unauthenticated and not is_loopback(listen):
        raise UnusableInput(
            f"--standalone cannot check tokens, so on {listen} anyone could read /metrics. Listen on 127.0.0.1, or add --unauthenticated"
        )
    return listen


@click.command()
@click.option("--standalone", is_flag=True, help="Run with no cluster: only serve /metrics, with pods named by UID.")
@click.option("--root", default="/", metavar="DIR", show_default=True, help="Sample DIR/proc and DIR/sys/fs/cgroup.")
@click.option(
    "--listen",
    metavar="HOST:PORT",
    help=f"For /metrics and the probes. Default: :{SIDECAR_PORT}, or 127.0.0.1:{SIDECAR_PORT} with --standalone.",
)
@click.option("--unauthenticated", is_flag=True, help="Let --standalone serve /metrics to anyone beyond loopback.")
@click.option("--node", envvar="NODE_NAME", show_envvar=True, help="This node's name.")
@click.option("--kubeconfig", metavar="FILE", help="Default: KUBECONFIG, or the pod's service account.")
@click.option(
    "--history",
    type=click.Path(path_type=Path, readable=False),
    metavar="DIR",
    envvar=HISTORY_VARIABLE,
    show_envvar=True,
    help="Keep the node's history in this folder.",
)
@click.version_option(package_name="podthaw")
def sidecar(
    standalone: bool,
    root: str,
    listen: str | None,
    unauthenticated: bool,
    node: str | None,
    kubeconfig: str | None,
    history: Path | None,
) -> None:
    """Sample this node's pods, publish their usage, and carry out the operator's requests."""
    if not os.path.isdir(os.path.join(root, CGROUP_ROOT)):
        raise UnusableInput(f"--root {root} has no {CGROUP_ROOT}")
    if not standalone and not node:
        raise UnusableInput("give --node or NODE_NAME, or run with --standalone")
    listen = _address(listen, standalone, unauthenticated)
    configure_logging()
    refuse_huge_pages()
    sampler = Sampler(root, os.environ.get(POD_UID_VARIABLE), int(os.environ.get(CPU_WEIGHT_VARIABLE, "0")))
    agent = None
    if node and not standalone:
        from podthaw_sidecar.agent import Agent  # the Kubernetes client is half of the sidecar's memory

        agent = Agent(sampler, node, kubeconfig, history)
    exposition = agent.exposition if agent else Exposition(sampler)

    def dead() -> str | None:
        """Why the liveness probe should fail. The API server is never a reason: an outage must not restart every sidecar."""
        if clock() - sampler.last_tick > _STALLED_SECONDS:
            return "sampling has stalled"
        return agent.hung() if agent else None

    endpoints = Endpoints(
        metrics=exposition.render,
        dead=dead,
        unready=agent.unready if agent else lambda: None,
        access=agent.access if agent else None,
    )

    def shut_down(*_: object) -> None:
        try:
            if agent:
                agent.save()
        finally:
            os._exit(0)  # every step can be resumed, and a hung read cannot be joined

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, shut_down)
    collect_regularly()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    sampler.try_tick()
    serve(listen, endpoints)
    threading.Thread(target=sampler.kills.run, name="oom-kills", daemon=True).start()
    threading.Thread(target=sampler.hangs.run, name="hangs", daemon=True).start()
    GpuReader(sampler).collector().start()
    if agent:
        agent.start()
    else:
        NodeReader(sampler).collector(lambda: time.time() - clock()).start()
    sampler.run()


def main() -> None:
    sys.exit(run(sidecar))
