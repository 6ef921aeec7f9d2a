"""Signs of life of kube-scheduler and kube-controller-manager: their Leases, and the pods that kubeadm gives them."""

from datetime import datetime

from podthaw.api.kinds import SERVICE
from podthaw.bundle.model import Bundle, Subject
from podthaw.kube.nodes import Lease
from podthaw.kube.selectors import Selector

SYSTEM_NAMESPACE = "kube-system"
CLUSTER_DNS = Subject(SERVICE.name, "kube-dns", SYSTEM_NAMESPACE)
STALE_LEASE_SECONDS = 60  # a leader renews its Lease every 2 s


def lease_renewed_at(program: str, bundle: Bundle) -> datetime | None:
    lease = bundle.find(Lease, program, SYSTEM_NAMESPACE)
    return lease.spec.renew_time if lease else None


def selector_of_component(program: str) -> Selector:
    return Selector.of_labels({"component": program})
