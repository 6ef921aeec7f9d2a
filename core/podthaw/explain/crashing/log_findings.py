"""Makes a Finding of an error in a container's log, with what the pod's spec and the cluster add to it."""

import posixpath
import re
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.bundle.model import Subject
from podthaw.explain.control_plane import CLUSTER_DNS
from podthaw.explain.crashing.backends import listens_elsewhere
from podthaw.explain.crashing.dependencies import (
    Address,
    Target,
    address_in,
    meant_service,
    service_by_kind,
    target_of,
    variable_for,
)
from podthaw.explain.crashing.endings import in_two_sentences
from podthaw.explain.crashing.log_errors import LogError
from podthaw.explain.crashing.log_patterns import CONNECTION_CAUSES, NAME_CAUSES, LogCause
from podthaw.explain.crashing.log_steps import MEANINGS_AND_STEPS, for_the_run_before
from podthaw.explain.finding import Finding
from podthaw.explain.pod_context import PodContext
from podthaw.explain.pod_status import is_ready
from podthaw.explain.services.context import ServiceContext
from podthaw.explain.services.index import services_selecting
from podthaw.explain.workloads.quotas import quota_on_services
from podthaw.kube.pod_spec import ContainerSpec, SecurityContext, Volume, VolumeMount
from podthaw.kube.services import Service
from podthaw.text import format_bytes, listing

# open /data/x: permission denied    mkdir: cannot create directory '/data/db'
_PATH = re.compile(r"""(?:^|(?<=[\s'"`(\[=‘]))(/[\w.@+-][\w.@+/-]{0,300})""")  # noqa: RUF001
# What follows the path of the script or source file that complains.
_SCRIPT = re.compile(r"(?:: (?:line )?\d|:\d|: \w{1,20}: )")
# listen tcp :8080    Port 8080 was already in use    bind on address ('0.0.0.0', 8080)
_LISTEN_PORT = re.compile(r"(?i)(?:(?:[\s\]:*\"']|\.\d{1,3}|localhost):|port[ =:]{1,2}|', )(\d{2,5})\b(?![:.]\d)")
_CREDENTIAL_VARIABLE = re.compile(r"PASS|PWD|USER|TOKEN|KEY|SECRET|AUTH|URL|URI|DSN")
# ports must be within range 0 - 65535    invalid port number
_BAD_PORT = re.compile(r"(?i)\binvalid (?:\w{1,12} )?port\b|\bports? (?:must|should) be |err_socket_bad_port")
# no pg_hba.conf entry for host "10.244.0.7"    Host '10.244.0.7' is not allowed to connect to this MySQL server
_HOST_REFUSED = re.compile(r"no pg_hba\.conf entry|is not allowed to connect to this")

_FOR_A_REFUSED_HOST = "Admit the pods' network at the server: in pg_hba.conf, or with a MySQL user for that host. If the server admits only TLS connections, turn on TLS in the client."
_FOR_LOCALHOST = "Give it the dependency's address, such as a Service's name, since localhost is probably a default: `kubectl set env {owner} -n {namespace} --list`."
_FOR_A_SIDECAR = "If another container of the pod should listen there, have this one wait for it. Otherwise give it the dependency's address: `kubectl set env {owner} -n {namespace} --list`."
_FOR_A_SERVICE = "Check that the Service has ready pods that listen on its targetPort, and that no NetworkPolicy is in the way: `kubectl describe service {service} -n {service_namespace}`."
_FOR_DNS_POLICY = "Set the pod's dnsPolicy to ClusterFirst, or with hostNetwork to ClusterFirstWithHostNet."
_FOR_HOST_PORT = (
    "Find what holds the port with `ss -ltnp` on {node}, and stop it or choose another port. Or do without hostNetwork."
)
_FOR_HOST_PATH = "Run the container as a user that may use the directory {host_path}, since fsGroup does not apply to a hostPath. Use chown or chmod on {node} only if that is this workload's alone, as they can lock out whatever else uses it."
_FOR_NO_FS_GROUP = "Set securityContext.fsGroup in the pod's spec to the group that the program runs as, or chown the volume in an init container. Either changes each of its files, also for any other pod that uses them."
_FOR_OWNERSHIP = "Run the container as the owner of the volume's files, since NFS and some drivers ignore fsGroup. Or, if nothing else uses them, chown them in an init container or on the storage server."
_FOR_FILE_MODE = "Set the volume's defaultMode, and the pod's fsGroup, so that the container's user can read it. To write there, copy the files to an emptyDir."
_FOR_READ_ONLY_ROOT = "Mount an emptyDir at the path that it writes to, or set readOnlyRootFilesystem: false."
_FOR_READ_ONLY_MOUNT = "Take readOnly off that volumeMount, or have the program write elsewhere."
_FOR_PROJECTED = (
    "Copy the files to an emptyDir in an init container and mount that, or mount only the file, with subPath."
)
_FOR_REMOUNTED = "The volume is exported read-only, or the kernel remounted it after I/O errors. Check the storage and the kernel log of {node}, then delete the pod to mount it anew."
_FOR_A_KEY = "Compare the file's name with the keys that are mounted there: `kubectl describe {source} -n {namespace}`."
_FOR_A_FULL_CLAIM = "Free space on the volume, or raise the claim's spec.resources.requests.storage: `kubectl edit pvc {claim} -n {namespace}`."
_FOR_LOCKED_OR_UNWRITABLE = "Check that its user may write to the data directory (securityContext.fsGroup), and that no other pod uses the same one."
_FOR_SHARED_MEMORY = "Mount an emptyDir with medium: Memory at /dev/shm, which otherwise has 64Mi."


class _Case(NamedTuple):
    context: PodContext
    container: ContainerSpec
    error: LogError


class _Detail(NamedTuple):
    """What the objects add. A field that is left out keeps the error's own."""

    fact: str = ""  # one sentence
    step: str = ""
    values: dict[str, str] = {}
    cause: LogCause | None = None
    caused_by: Subject | None = None
    is_certain: bool = False
    is_likely: bool = False
    finding: Finding | None = None  # about another object, in place of the pod's
    group: str | None = None


def address_of(error: LogError) -> Address | None:
    return address_in([error.message, *error.nearby]) if error.cause in CONNECTION_CAUSES + NAME_CAUSES else None


def _service_to_follow(context: PodContext, service: Service) -> Subject | None:
    """A pod that calls its own Service is that Service's trouble, and not the other way round."""
    selects_it = service.spec.selector and service.selector(context.pod.metadata.labels)
    return None if selects_it and service.metadata.namespace == context.namespace else Subject.of_object(service)


def _where_it_is_set(case: _Case, text: str, fact: str = "") -> str:
    """One sentence, which opens with `fact`."""
    variable = variable_for(case.container, text)
    if variable is None:
        return _sentence(fact)
    source = f"address seems to come from the environment variable {variable}."
    return f"{fact}; the {source}" if fact else f"The {source}"


def _absent_service(case: _Case, target: Target) -> _Detail:
    meant = meant_service(case.context, target)
    hint = f", but there is {meant}" if meant else ""
    fact = f"There is no Service {target.name} in {target.namespace}{hint}"
    quota = None if meant else quota_on_services(case.context.bundle, target.namespace)
    fact = _where_it_is_set(case, target.name, fact)
    return _Detail(fact, cause=LogCause.NO_SUCH_SERVICE, caused_by=quota, is_certain=True)


def _unresolved(case: _Case) -> _Detail:
    context, spec = case.context, case.context.pod.spec
    address = address_of(case.error)
    target = target_of(context, address) if address else None
    if target is None:
        if case.error.cause == LogCause.DNS_UNAVAILABLE:
            return _Detail(caused_by=CLUSTER_DNS)
        return _Detail(_where_it_is_set(case, address.host if address else case.error.message))
    if (service := target.service) is None:
        return _absent_service(case, target)
    exists = f"The Service {target.name} exists"
    policy = spec.dns_policy or "ClusterFirst"
    if policy in ("Default", "None") or (spec.host_network and policy == "ClusterFirst"):
        network = " with hostNetwork" if spec.host_network else ""
        return _Detail(
            f"{exists}, but the pod's dnsPolicy {policy}{network} bypasses the cluster's DNS.", _FOR_DNS_POLICY
        )
    if service.spec.external_name:
        return _Detail(f"The Service {target.name} is an alias of {service.spec.external_name}.")
    if service.is_headless and case.error.cause == LogCause.NAME_NOT_RESOLVED:
        fact = f"{exists} and is headless, so its names resolve only for pods that are ready."
        values = {"service": target.name, "service_namespace": target.namespace}
        return _Detail(fact, _FOR_A_SERVICE, values, caused_by=_service_to_follow(context, service))
    return _Detail(f"{exists}, so the name should resolve.", cause=LogCause.DNS_UNAVAILABLE, caused_by=CLUSTER_DNS)


def _on_another_port(case: _Case, service: Service, port: int | None) -> Finding | None:
    if case.error.cause == LogCause.CONNECTION_TIMED_OUT:
        return None
    return listens_elsewhere(case.context, case.error, service, port)


def _probable_server(case: _Case) -> Service | None:
    service = service_by_kind(case.context, [case.error.message, *case.error.nearby])
    return service if service and _service_to_follow(case.context, service) else None


def _unreachable_with_no_address(case: _Case) -> _Detail:
    service = _probable_server(case)
    if service is None:
        return _Detail(_where_it_is_set(case, case.error.message))
    ports = listing(str(port.port) for port in service.spec.ports)
    fact = f"The error names no address, but it probably needs the Service {service.metadata.name}"
    fact += f", on port {ports}." if ports else "."
    return _Detail(fact, caused_by=Subject.of_object(service), finding=_on_another_port(case, service, None))


def _database(case: _Case) -> _Detail:
    service = _probable_server(case)
    return _Detail(f"The database is probably behind the Service {service.metadata.name}." if service else "")


def _shared_database(case: _Case) -> _Detail:
    """A database that refuses all its clients is told once."""
    service = _probable_server(case)
    return _database(case)._replace(group=f"{case.context.namespace}/{service.metadata.name}" if service else None)


def _unreachable(case: _Case) -> _Detail:
    context, address = case.context, address_of(case.error)
    if address is None:
        return _unreachable_with_no_address(case)
    if address.is_own_pod:
        step = _FOR_A_SIDECAR if len(context.pod.long_running_containers) > 1 else _FOR_LOCALHOST
        return _Detail(f"{address} is the pod itself, where nothing listens on that port.", step)
    target = target_of(context, address)
    if target is None or (target.service is None and case.error.cause != LogCause.DEPENDENCY_UNAVAILABLE):
        return _Detail("" if address.host in case.error.gist.lower() else f"The address is {address}.")
    if (service := target.service) is None:
        return _absent_service(case, target)
    ports = [port.port for port in service.spec.ports if port.port]
    has_own_ports = not service.is_headless and not service.spec.external_name
    if has_own_ports and ports and address.port and address.port not in ports:
        fact = f"The Service {target.name} has no port {address.port}, only {listing(map(str, ports), 5)}"
        return _Detail(_where_it_is_set(case, target.name, fact), cause=LogCause.NO_SUCH_SERVICE_PORT, is_certain=True)
    if (target.name, target.namespace) == ("kubernetes", "default"):
        return _Detail(f"{address} is the Kubernetes API server.")
    values = {"service": target.name, "service_namespace": target.namespace}
    pods = ServiceContext(service, context.bundle).pods if service.spec.selector else []
    is_unready = bool(pods) and not any(map(is_ready, pods))
    fact = f"{address} is the Service {target.name} in {target.namespace}"
    fact += ", none of whose pods is ready." if is_unready else "."
    to_follow = _service_to_follow(context, service)
    finding = _on_another_port(case, service, address.port) if to_follow else None
    return _Detail(fact, _FOR_A_SERVICE, values, caused_by=to_follow, finding=finding)


def _wrong_server(case: _Case) -> _Detail:
    return _Detail(_where_it_is_set(case, case.error.message))


def _port_in_use(case: _Case) -> _Detail:
    pod = case.context.pod
    if pod.spec.host_network:
        return _Detail("The pod has hostNetwork, so it shares its ports with all on the node.", _FOR_HOST_PORT)
    others = [other for other in pod.long_running_containers if other.name != case.container.name]
    found = _LISTEN_PORT.search(case.error.message)
    ports = {int(found[1])} if found else {port.container_port for port in case.container.ports or ()}
    for other in others:
        if shared := [port.container_port for port in other.ports or () if port.container_port in ports]:
            return _Detail(
                f"Container {other.name} of the same pod declares port {shared[0]}, and they share one network."
            )
    return _Detail(f"It shares the pod's ports with {listing(other.name for other in others)}." if others else "")


def _security(case: _Case) -> tuple[SecurityContext, SecurityContext]:
    """The container's, and the pod's."""
    empty = SecurityContext()
    return case.container.security_context or empty, case.context.pod.spec.security_context or empty


def _user(case: _Case) -> str:
    own, shared = _security(case)
    user = shared.run_as_user if own.run_as_user is None else own.run_as_user
    return "the image's user" if user is None else f"user {user}"


def _runs_as(case: _Case) -> _Detail:
    return _Detail(f"It runs as {_user(case)}.")


# The reason of a finding with one of these causes, if its file is in a place that is meant to be writable.
ON_THE_NODES_DISK, ON_A_VOLUME = "OnNodeDisk", "OnVolume"
FILE_ERRORS = (LogCause.NO_SPACE_LEFT, LogCause.READ_ONLY_FILESYSTEM, LogCause.VOLUME_IO_ERROR)


class _Place(NamedTuple):
    path: str | None
    mount: VolumeMount | None = None
    volume: Volume | None = None

    @property
    def source(self) -> str | None:
        """As kubectl names the ConfigMap or Secret."""
        if self.volume and self.volume.config_map:
            return f"configmap/{self.volume.config_map.name}"
        return f"secret/{self.volume.secret.secret_name}" if self.volume and self.volume.secret else None

    def claim(self, context: PodContext) -> str | None:
        return context.pod.claim_of(self.volume) if self.volume else None

    def in_words(self, context: PodContext) -> str:
        if self.mount is None or self.volume is None:
            return f"{self.path} is in the image, on no volume" if self.path else ""
        host_path = self.volume.host_path and f"hostPath {self.volume.host_path.path}"
        claim = self.claim(context)
        backing = host_path or (claim and f"claim {claim}") or self.source
        volume = (
            f"the volume {self.volume.name}{f' ({backing})' if backing else ''}, mounted at {self.mount.mount_path}"
        )
        return f"{self.path} is on {volume}" if self.path else f"The file is probably on {volume}"


def _writable_place(case: _Case) -> str:
    """Where the error's file is, or must be. Empty if that is unknown, in memory, or meant to be read-only."""
    place, volumes = _place_of(case), case.context.pod.spec.volumes
    if place.mount and place.volume:
        if place.mount.read_only or place.volume.is_in_memory or not _holds_data(place.volume):
            return ""
        is_local = place.volume.host_path is not None or place.volume.empty_dir is not None
        return ON_THE_NODES_DISK if is_local else ON_A_VOLUME
    is_special = re.search(r"/(?:dev|sys|proc)/|shared memory", case.error.message)
    if is_special or _security(case)[0].read_only_root_filesystem:
        return ""
    is_known = place.path is not None or not any(volume.telling or volume.is_in_memory for volume in volumes)
    return ON_THE_NODES_DISK if is_known else ""


def _holds_data(volume: Volume) -> bool:
    sources = (volume.persistent_volume_claim, volume.ephemeral, volume.host_path, volume.nfs, volume.empty_dir)
    return any(source is not None for source in sources)


def _place_of(case: _Case) -> _Place:
    """Where the error's file lies. With no absolute path, it is the container's only volume for data, if it has one."""
    volumes = {volume.name: volume for volume in case.context.pod.spec.volumes}
    mounts = [mount for mount in case.container.volume_mounts if mount.name in volumes]
    message = case.error.message
    paths = [found[1] for found in _PATH.finditer(message) if not _SCRIPT.match(message, found.end())]
    paths = [posixpath.normpath(path.rstrip(".")) for path in paths]
    for path in reversed(paths):
        holding = [mount for mount in mounts if f"{path}/".startswith(f"{mount.mount_path.rstrip('/')}/")]
        if mount := max(holding, key=lambda mount: len(mount.mount_path), default=None):
            return _Place(path, mount, volumes[mount.name])
    if paths:
        return _Place(paths[-1])
    for_data = [mount for mount in mounts if _holds_data(volumes[mount.name])]
    return _Place(None, for_data[0], volumes[for_data[0].name]) if len(for_data) == 1 else _Place(None)


def _sentence(words: str) -> str:
    return f"{words}." if words else ""


def _permission(case: _Case) -> _Detail:
    place = _place_of(case)
    group = _security(case)[1].fs_group
    with_group = "no fsGroup" if group is None else f"fsGroup {group}"
    runs_as = f"runs as {_user(case)}, with {with_group}."
    where = place.in_words(case.context)
    fact = f"{where}, and the container {runs_as}" if where else f"It {runs_as}"
    if place.volume is None:
        return _Detail(fact)
    if place.volume.host_path:
        return _Detail(fact, _FOR_HOST_PATH, {"host_path": place.volume.host_path.path})
    if not _holds_data(place.volume):
        return _Detail(fact, _FOR_FILE_MODE)
    return _Detail(fact, _FOR_NO_FS_GROUP if group is None and not place.volume.nfs else _FOR_OWNERSHIP)


def _read_only(case: _Case) -> _Detail:
    place = _place_of(case)
    words = place.in_words(case.context)
    if place.source:
        return _Detail(f"{words}, and such a volume is always read-only.", _FOR_PROJECTED)
    if place.mount and place.mount.read_only:
        return _Detail(f"{words} with readOnly: true.", _FOR_READ_ONLY_MOUNT)
    if _security(case)[0].read_only_root_filesystem and not (place.path and place.mount):
        return _Detail("The container has readOnlyRootFilesystem: true.", _FOR_READ_ONLY_ROOT)
    return _Detail(_sentence(words), _FOR_REMOUNTED if place.volume and _holds_data(place.volume) else "")


def _file_not_found(case: _Case) -> _Detail:
    place = _place_of(case)
    if place.path is None:
        return _Detail()
    if place.mount is None:
        return _Detail(f"No volume is mounted at {place.path}.")
    fact = _sentence(place.in_words(case.context))
    return _Detail(fact, _FOR_A_KEY, {"source": place.source}) if place.source else _Detail(fact)


def _no_space(case: _Case) -> _Detail:
    place = _place_of(case)
    if place.mount is None and re.search(r"/dev/shm|shared memory", case.error.message):
        return _Detail("It is its shared memory that is full.", _FOR_SHARED_MEMORY)
    if place.path and place.mount is None:
        return _Detail(f"{place.path} is on no volume, so it is the node's disk that is full.")
    fact, claim = _sentence(place.in_words(case.context)), place.claim(case.context)
    return _Detail(fact, _FOR_A_FULL_CLAIM, {"claim": claim}) if claim else _Detail(fact)


def _data_volume(case: _Case) -> _Detail:
    place = _place_of(case)
    return _Detail(_sentence(place.in_words(case.context)) if place.mount else "")


def _locked(case: _Case) -> _Detail:
    detail = _data_volume(case)
    return detail._replace(step=_FOR_LOCKED_OR_UNWRITABLE) if "not writable" in case.error.message else detail


def _bad_port(case: _Case) -> _Detail:
    """A program that rejects its port often reads it from NAME_PORT, which Kubernetes sets for the Service NAME."""
    context = case.context
    if context.pod.spec.enable_service_links is False or not _BAD_PORT.search(case.error.message):
        return _Detail()
    own = {variable.name for variable in case.container.env}
    if any(name.endswith("PORT") for name in own):
        return _Detail()
    for service in services_selecting(context.bundle, context.namespace, context.pod.metadata.labels):
        if not service.is_headless:
            name = service.metadata.name
            fact = f"The Service {name} sets {name.upper().replace('-', '_')}_PORT."
            return _Detail(fact, cause=LogCause.SERVICE_LINK_CLASH, is_likely=True)
    return _Detail()


def _credentials(case: _Case) -> _Detail:
    if _HOST_REFUSED.search(case.error.message):
        return _Detail("The server has no rule that admits this user from the pod's address.", _FOR_A_REFUSED_HOST)
    sources = []
    for variable in case.container.env:
        secret = variable.value_from and variable.value_from.secret_key_ref
        if secret and _CREDENTIAL_VARIABLE.search(variable.name):
            sources.append(f"{variable.name} from the Secret {secret.name}")
        elif re.search("PASS|PWD", variable.name):
            sources.append(f"{variable.name} from its env")
    sources += [f"the Secret {source.secret_ref.name}" for source in case.container.env_from if source.secret_ref]
    return _Detail(f"It takes {listing(sources)}." if sources else "")


def _configuration(case: _Case) -> _Detail:
    if source := _place_of(case).source:
        return _Detail(f"The file comes from {source}.")
    mounted = {mount.name for mount in case.container.volume_mounts}
    names = [v.config_map.name for v in case.context.pod.spec.volumes if v.config_map and v.name in mounted]
    return _Detail(f"It mounts the ConfigMap {listing(names)}." if names else "")


def _architecture(case: _Case) -> _Detail:
    node = case.context.node
    if node is None:
        return _Detail()
    info = node.status.node_info
    architecture = (info and info.architecture) or node.metadata.labels.get("kubernetes.io/arch")
    image = f", and the image is {case.container.image}" if case.container.image else ""
    return _Detail(f"The node {node.metadata.name} is {architecture}{image}." if architecture else "")


def _memory_limit(case: _Case) -> _Detail:
    limit = case.container.limit("memory")
    return _Detail(f"Its memory limit is {format_bytes(limit)}." if limit else "")


_DETAILS: dict[LogCause, Callable[[_Case], _Detail]] = {
    **dict.fromkeys(NAME_CAUSES, _unresolved),
    **dict.fromkeys(CONNECTION_CAUSES, _unreachable),
    LogCause.WRONG_GRPC_SERVER: _wrong_server,
    LogCause.PORT_IN_USE: _port_in_use,
    LogCause.PRIVILEGED_PORT: _runs_as,
    LogCause.PRIVILEGE_MISSING: _runs_as,
    LogCause.USER_NOT_IN_IMAGE: _runs_as,
    LogCause.FILE_PERMISSION_DENIED: _permission,
    LogCause.READ_ONLY_FILESYSTEM: _read_only,
    LogCause.FILE_NOT_FOUND: _file_not_found,
    LogCause.NO_SPACE_LEFT: _no_space,
    LogCause.VOLUME_IO_ERROR: _data_volume,
    LogCause.DATA_LOCKED: _locked,
    LogCause.FILE_MODE_TOO_OPEN: _data_volume,
    LogCause.DATA_CORRUPT: _data_volume,
    LogCause.LOGIN_REFUSED: _credentials,
    LogCause.BAD_CONFIGURATION: _configuration,
    LogCause.EXEC_FORMAT_ERROR: _architecture,
    LogCause.HEAP_EXHAUSTED: _memory_limit,
    LogCause.WORKERS_KILLED: _memory_limit,
    LogCause.BAD_ADDRESS: _wrong_server,
    LogCause.DATABASE_HOST_UNSET: _database,
    LogCause.DATABASE_FULL: _shared_database,
    LogCause.DATABASE_READ_ONLY: _shared_database,
    LogCause.CONNECTIONS_EXHAUSTED: _shared_database,
    LogCause.APPLICATION_ERROR: _bad_port,
}


def log_finding(
    context: PodContext, container: str, error: LogError, lead: str, *, is_likely: bool = False, previous: bool = False
) -> Finding:
    """`lead` opens the summary, as in "Container app is not ready". `previous` says that the log is of the run before."""
    spec = context.pod.spec.container(container) or ContainerSpec(container)
    detail = _DETAILS[error.cause](_Case(context, spec, error)) if error.cause in _DETAILS else _Detail()
    if detail.finding:
        return detail.finding
    cause = detail.cause or error.cause
    meaning, step = MEANINGS_AND_STEPS[cause]
    step = detail.step or step
    if previous:
        step = for_the_run_before(step)
    account = context.pod.spec.service_account_name or "default"
    finding = context.finding(
        cause,
        in_two_sentences(lead, f'It {meaning}: "{error.gist}".', detail.fact),
        context.step(step, container=container, account=account, **detail.values),
        quotes=[error.line],
        is_likely=is_likely or detail.is_likely or (error.is_doubtful and not detail.is_certain),
        variant=container,
        group=detail.group,
        caused_by=detail.caused_by,
    )
    return replace(finding, reason=_writable_place(_Case(context, spec, error))) if cause in FILE_ERRORS else finding
