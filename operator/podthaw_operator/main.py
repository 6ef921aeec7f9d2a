"""podthaw-operator."""

import gc
import sys

import click
from prometheus_client import disable_created_metrics, generate_latest

from podthaw.kube.access import MetricsAccess
from podthaw.kube.client import Client
from podthaw.memory import collect_regularly, refuse_huge_pages
from podthaw.program import configure_logging, run
from podthaw.serving import Endpoints, serve
from podthaw_operator import metrics
from podthaw_operator.wiring import Operator


@click.command()
@click.option("--listen", default=":9754", metavar="HOST:PORT", show_default=True, help="For /metrics and the probes.")
@click.option("--kubeconfig", metavar="FILE", help="Default: KUBECONFIG, or the pod's service account.")
@click.version_option(package_name="podthaw")
def command(listen: str, kubeconfig: str | None) -> None:
    """Deploy the sidecars, notice stuck pods, and decide what to do about them."""
    configure_logging()
    refuse_huge_pages()
    disable_created_metrics()  # type: ignore[no-untyped-call]
    operator = Operator(Client("podthaw-operator", kubeconfig))
    context = operator.context
    endpoints = Endpoints(
        metrics=lambda: generate_latest(metrics.REGISTRY),
        dead=operator.dead,
        unready=lambda: None if context.informed else "the cluster has not been listed yet",
        access=MetricsAccess(context.client, is_open=lambda: context.config.metrics.unauthenticated),
    )
    serve(listen, endpoints)
    collect_regularly()
    # kopf leaves cycles behind each event. Python clears old ones only when they number a quarter of what it tracks.
    gc.collect()  # finds nothing, but recounts what is tracked
    operator.run()


def main() -> None:
    sys.exit(run(command))
