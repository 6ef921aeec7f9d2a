"""Where the API server is, how it is reached, and as whom: the same as for kubectl with the same files."""

import os
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple
from urllib.parse import quote

import urllib3

from podthaw.api.record import Json
from podthaw.errors import UnusableInput, first_line
from podthaw.kube import transport
from podthaw.kube.credentials import KubeconfigUser, authorization, service_account
from podthaw.kube.kubeconfig import KubeContext, kubeconfig_paths, load_context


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
        self._path = path
        self._lock = threading.Lock()  # so that one thread renews the credentials for all
        self._tls_versions: list[object] | None = None
        chosen = chosen_context(path, context)
        self.namespace = chosen.namespace or "default"
        with _explaining(path):
            self._impersonation = _impersonation_headers(chosen.user, impersonation)
            if chosen.cluster:
                self._cluster = chosen.cluster
                self._renew = KubeconfigUser(chosen.cluster, chosen.user).credential
            else:
                self._cluster, self._renew = service_account()
            self.server: str = self._cluster["server"].rstrip("/")
            self._proxy = transport.choose_proxy(self._cluster, in_pod=not chosen.cluster)
            self._credential = self._renew()
            self._follow_certificates()

    def tls_context(self) -> ssl.SSLContext:
        return transport.tls_context(self._cluster, self._credential.user)

    def _follow_certificates(self) -> None:
        """Makes the pool, and a new one when a file is rotated or a plugin gives another certificate."""
        versions = transport.tls_versions(self._cluster, self._credential.user)
        if versions != self._tls_versions:
            self.pool = transport.make_pool(self._cluster, self._credential.user, self._proxy)
            self._tls_versions = versions

    def headers(self) -> urllib3.HTTPHeaderDict:
        """The credentials for the next request. They are cached until they expire."""
        with self._lock:
            if time.time() >= self._credential.expires_at:
                with _explaining(self._path):
                    self._credential = self._renew()
            with suppress(OSError):  # a file that is missing or half written: keep what was loaded, and try again
                self._follow_certificates()
        headers = urllib3.HTTPHeaderDict(self._impersonation)
        headers.update(authorization(self._credential.user))
        return headers
