"""Where the API server is, how it is reached, and as whom: the same as for kubectl with the same files."""

import ipaddress
import os
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple
from urllib.parse import quote, urlsplit
from urllib.request import getproxies_environment

import urllib3
from kubernetes import config as loaders
from kubernetes.client import Configuration
from kubernetes.client.rest import RESTClientObject

from podthaw.api.record import Json
from podthaw.errors import UnusableInput, first_line
from podthaw.kube.kubeconfig import KubeContext, kubeconfig_paths, load_context, run_credential_plugin

_STATIC_CREDENTIALS = {"token", "tokenFile", "username", "client-certificate", "client-certificate-data"}
_MIN_CREDENTIAL_SECONDS = 10  # for a plugin whose clock says that everything has expired


def _client_context(ca_file: str | None, cert_file: str | None, key_file: str | None, verify: bool) -> ssl.SSLContext:
    """Checks the API server's certificate as kubectl does. Python's default context differs in two ways, by version:

    - From 3.13 it refuses a CA with no key identifiers, which older EKS and GKE clusters have.
    - Before 3.13 it refuses a CA file that holds only an intermediate.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # checks the chain and the name, without VERIFY_X509_STRICT
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.hostname_checks_common_name = False
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif ca_file:
        context.load_verify_locations(ca_file)
    else:
        context.load_default_certs()
    if cert_file:
        context.load_cert_chain(cert_file, key_file)
    return context


class Impersonation(NamedTuple):
    """Each part that is given takes the place of the kubeconfig's."""

    user: str | None = None
    groups: tuple[str, ...] = ()
    uid: str | None = None


def _impersonation_headers(user: Json, given: Impersonation) -> list[tuple[str, str]]:
    name = given.user or user.get("as")
    headers = [("Impersonate-Group", group) for group in given.groups or user.get("as-groups", ())]
    if uid := given.uid or user.get("as-uid"):
        headers.append(("Impersonate-Uid", uid))
    for key, values in user.get("as-user-extra", {}).items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    if headers and not name:
        raise UnusableInput("a group or a UID can be impersonated only with a user: add --as")
    return [(key, str(value)) for key, value in (("Impersonate-User", name), *headers) if value]


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _choose_proxy(settings: Configuration, cluster: Json) -> None:
    server = urlsplit(settings.host)
    if proxy := cluster.get("proxy-url"):
        settings.no_proxy = None  # NO_PROXY is only about the environment's proxy
    elif not _is_loopback(server.hostname or ""):
        proxy = getproxies_environment().get(server.scheme)
    if proxy and "://" not in proxy:
        proxy = f"http://{proxy}"
    # kubectl lets a SOCKS proxy resolve the server's name, which is often known only behind it.
    settings.proxy = proxy and proxy.replace("socks5://", "socks5h://", 1)


def _tls_file_versions(settings: Configuration) -> list[tuple[int, int]]:
    paths = filter(None, (settings.ssl_ca_cert, settings.cert_file, settings.key_file))
    return [(stat.st_mtime_ns, stat.st_size) for stat in map(os.stat, paths)]


@contextmanager
def _explaining(path: str | None) -> Iterator[None]:
    try:
        yield
    except UnusableInput:
        raise
    except Exception as error:  # the loaders pass on whatever YAML and files raise
        named = path or os.environ.get("KUBECONFIG") or "~/.kube/config"
        problem = f"cannot use the kubeconfig {named}: {first_line(error).rstrip('.')}"
        raise UnusableInput(f"{problem}. Set KUBECONFIG or --context") from error


def chosen_context(path: str | None, context: str | None) -> KubeContext:
    """From the given kubeconfig, else KUBECONFIG, else ~/.kube/config. An empty one means the pod's service account."""
    with _explaining(path):
        files = kubeconfig_paths(path)
        if files or path or context or "KUBERNETES_SERVICE_HOST" not in os.environ:
            return load_context(files, context)
    return KubeContext({}, {}, None)


class Connection:
    def __init__(self, path: str | None, context: str | None, impersonation: Impersonation) -> None:
        self._lock = threading.Lock()  # so that one thread renews the credentials for all
        self._expires_at = float("inf")
        self._context = chosen_context(path, context)
        with _explaining(path):
            self._impersonation = _impersonation_headers(self._context.user, impersonation)
            self._load()
        self.namespace = self._context.namespace or "default"

    def _load(self) -> None:
        cluster, user = self._context.cluster, self._context.user
        settings = Configuration()
        settings.connection_pool_maxsize = 16
        if "exec" in user and not _STATIC_CREDENTIALS & user.keys():
            user, expires_at = run_credential_plugin(user["exec"], cluster)
            self._expires_at = max(expires_at, time.time() + _MIN_CREDENTIAL_SECONDS)
        if cluster:
            chosen = {
                "current-context": "chosen",
                "contexts": [{"name": "chosen", "context": {"cluster": "chosen", "user": "chosen"}}],
                "clusters": [{"name": "chosen", "cluster": {k: v for k, v in cluster.items() if k != "proxy-url"}}],
                "users": [{"name": "chosen", "user": {key: value for key, value in user.items() if key != "exec"}}],
            }
            loaders.load_kube_config_from_dict(chosen, None, settings, persist_config=False)
            _choose_proxy(settings, cluster)
        else:
            loaders.load_incluster_config(settings)
        self.settings = settings
        self._make_pool()

    def tls_context(self) -> ssl.SSLContext:
        settings = self.settings
        return _client_context(settings.ssl_ca_cert, settings.cert_file, settings.key_file, settings.verify_ssl)

    def _make_pool(self) -> None:
        versions = _tls_file_versions(self.settings)
        context = self.settings.proxy_ssl_context = self.tls_context()
        pool: urllib3.PoolManager = RESTClientObject(self.settings).pool_manager
        # Given the files too, urllib3 would load them again for each connection, while other threads use the context.
        pool.connection_pool_kw.update(ssl_context=context, ca_certs=None, cert_file=None, key_file=None)
        self.pool = pool
        self._tls_versions = versions

    def _follow_rotated_certificates(self) -> None:
        with suppress(OSError):  # a file that is missing or half written: keep what was loaded, and try again next time
            if _tls_file_versions(self.settings) != self._tls_versions:
                self._make_pool()

    def headers(self) -> urllib3.HTTPHeaderDict:
        """The credentials for the next request. A plugin's credentials are cached until they expire."""
        with self._lock:
            if time.time() >= self._expires_at:
                self._load()
            self._follow_rotated_certificates()
        headers = urllib3.HTTPHeaderDict(self._impersonation)
        headers.update({auth["key"]: auth["value"] for auth in self.settings.auth_settings().values() if auth["value"]})
        return headers
