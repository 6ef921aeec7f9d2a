"""JSON requests over the kubernetes client's credentials and connection pool.

The generated API classes are not used: they double the process's memory and decode every field.
"""

import os
import time
from collections.abc import Callable, Iterator
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from urllib.parse import urlencode

import msgspec
import urllib3
from kubernetes import config as kubeconfig
from kubernetes.client import Configuration
from kubernetes.client.rest import RESTClientObject

from podthaw.api.kinds import Kind
from podthaw.api.record import Json
from podthaw.errors import UnusableInput, first_line

_PAGE = 500
_METADATA = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1"
_WATCH_SLACK_SECONDS = 10
_CLOCK_TOLERANCE_SECONDS = 3  # the Date header has whole seconds, and takes time to arrive


class ApiError(Exception):
    """The server's refusal, or with status 0, no answer."""

    def __init__(self, status: int, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after

    @property
    def about_one_object(self) -> bool:
        """Whether requests for other objects may well succeed."""
        return self.status in (400, 403, 404, 409, 413, 422)


def _refusal(response: urllib3.BaseHTTPResponse) -> ApiError:
    try:
        message = str(msgspec.json.decode(response.data)["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        message = f"HTTP {response.status} {response.reason}"
    retry_after = response.headers.get("Retry-After", "")
    return ApiError(response.status, message, min(int(retry_after), 300) if retry_after.isdigit() else 0)


def _no_answer(error: Exception) -> ApiError:
    return ApiError(0, first_line(error.__cause__ or error))


def _decode(data: bytes) -> Json:
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise ApiError(0, "the answer is not a Kubernetes object") from error


class Client:
    def __init__(self, agent: str, path: str | None = None, context: str | None = None, timeout: float = 15) -> None:
        """Uses the given kubeconfig, else KUBECONFIG, else the pod's service account, else ~/.kube/config."""
        self.agent, self._timeout, self._quiet_until = agent, timeout, 0.0
        self.on_write: Callable[[str], None] = lambda path: None
        self.namespace = "default"
        self._server_clock: tuple[str, float] | None = None
        self._settings = Configuration()
        self._settings.connection_pool_maxsize = 16
        path = path or os.environ.get("KUBECONFIG")
        try:
            if not path and not context and "KUBERNETES_SERVICE_HOST" in os.environ:
                kubeconfig.load_incluster_config(self._settings)
            else:
                kubeconfig.load_kube_config(path, context, self._settings, persist_config=False)
                contexts, current = kubeconfig.list_kube_config_contexts(path)
                chosen = next((entry for entry in contexts if entry["name"] == context), current)
                self.namespace = chosen["context"].get("namespace") or "default"
            self._pool = RESTClientObject(self._settings).pool_manager
        except Exception as error:  # the loader passes on whatever YAML, files and exec plugins raise
            problem = f"cannot use the kubeconfig {path or '~/.kube/config'}: {first_line(error).rstrip('.')}"
            raise UnusableInput(f"{problem}. Set KUBECONFIG or --context") from error
        self.server: str = self._settings.host

    def connection(self) -> Json:
        """The present credentials, in the terms of kopf's ConnectionInfo."""
        settings = self._settings
        header = next((auth["value"] for auth in settings.auth_settings().values()), None) or ""
        scheme, _, token = header.partition(" ")
        return {
            "server": settings.host,
            "ca_path": settings.ssl_ca_cert,
            "insecure": not settings.verify_ssl,
            "scheme": scheme or None,
            "token": token or None,
            "certificate_path": settings.cert_file,
            "private_key_path": settings.key_file,
        }

    def now(self) -> float:
        """The time by the API server's clock, which every timestamp that podthaw writes or judges follows."""
        local = time.time()
        if self._server_clock is None or not (fields := parsedate_tz(self._server_clock[0])):
            return local
        server = mktime_tz(fields) + 0.5 + time.monotonic() - self._server_clock[1]
        return local if abs(server - local) < _CLOCK_TOLERANCE_SECONDS else server

    def _send(
        self, method: str, path: str, query: Json, body: object, headers: dict[str, str], timeout: float, stream: bool
    ) -> urllib3.BaseHTTPResponse:
        if (quiet := self._quiet_until - time.monotonic()) > 0 and method != "GET":
            raise ApiError(429, "the API server asked for a pause", quiet)
        if method != "GET":
            self.on_write(path)
        headers = {"User-Agent": self.agent, "Accept": "application/json", **headers}
        headers |= {auth["key"]: auth["value"] for auth in self._settings.auth_settings().values() if auth["value"]}
        parameters = urlencode({key: value for key, value in query.items() if value is not None})
        try:
            response: urllib3.BaseHTTPResponse = self._pool.urlopen(
                method,
                f"{self.server}{path}{'?' * bool(parameters)}{parameters}",
                body=None if body is None else msgspec.json.encode(body),
                headers=headers,
                timeout=urllib3.Timeout(connect=min(self._timeout, 5), read=timeout),
                retries=False,
                preload_content=not stream,
            )
            if date := response.headers.get("Date"):
                self._server_clock = date, time.monotonic()
            if response.status < 300:
                return response
            refusal = _refusal(response)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise _no_answer(error) from error
        if refusal.retry_after:
            self._quiet_until = time.monotonic() + refusal.retry_after
        raise refusal

    def request(
        self, method: str, path: str, body: object = None, content_type: str = "application/json", **query: object
    ) -> Json:
        return _decode(self._send(method, path, query, body, {"Content-Type": content_type}, self._timeout, False).data)

    def _unless(self, status: int, call: Callable[[], Json]) -> Json | None:
        try:
            return call()
        except ApiError as error:
            if error.status == status:
                return None
            raise

    def get(self, kind: Kind, name: str, namespace: str | None = None) -> Json | None:
        return self._unless(404, lambda: self.request("GET", kind.path(name, namespace)))

    def create(self, kind: Kind, document: Json) -> Json | None:
        """None if it exists already."""
        path = kind.path(namespace=document["metadata"].get("namespace"))
        return self._unless(409, lambda: self.request("POST", path, document, fieldManager=self.agent))

    def replace(self, kind: Kind, document: Json) -> Json:
        metadata = document["metadata"]
        return self.request(
            "PUT", kind.path(metadata["name"], metadata.get("namespace")), document, fieldManager=self.agent
        )

    def apply(self, kind: Kind, document: Json, subresource: str = "") -> Json:
        """Server-side apply: what this program set before and leaves out now is removed."""
        metadata = document["metadata"]
        path = kind.path(metadata["name"], metadata.get("namespace")) + (subresource and f"/{subresource}")
        return self.request(
            "PATCH", path, document, "application/apply-patch+yaml", fieldManager=self.agent, force="true"
        )

    def merge(self, kind: Kind, name: str, namespace: str | None, patch: Json) -> Json:
        path = kind.path(name, namespace)
        return self.request("PATCH", path, patch, "application/merge-patch+json", fieldManager=self.agent)

    def delete(self, kind: Kind, name: str, namespace: str | None, uid: str, grace: int | None = None) -> None:
        options = {"preconditions": {"uid": uid}} | ({} if grace is None else {"gracePeriodSeconds": grace})
        self._unless(404, lambda: self.request("DELETE", kind.path(name, namespace), options))

    def pages(
        self, kind: Kind, namespace: str | None = None, metadata_only: bool = False, **selectors: object
    ) -> Iterator[Json]:
        headers = {"Accept": _METADATA.format("List")} if metadata_only else {}
        query = {"limit": _PAGE, **selectors}
        while True:
            page = _decode(
                self._send("GET", kind.path(None, namespace), query, None, headers, self._timeout, False).data
            )
            yield page
            query["continue"] = page["metadata"].get("continue")
            if not query["continue"]:
                return

    def items(
        self, kind: Kind, namespace: str | None = None, metadata_only: bool = False, **selectors: object
    ) -> Iterator[Json]:
        for page in self.pages(kind, namespace, metadata_only, **selectors):
            yield from page["items"] or ()

    def watch(
        self, kind: Kind, namespace: str | None, metadata_only: bool, version: str, seconds: int, **selectors: object
    ) -> Iterator[Json]:
        """Events until the server ends the watch. One that has died silently raises soon after that was due."""
        query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": seconds, "allowWatchBookmarks": "true"}
        headers = {"Accept": _METADATA.format("")} if metadata_only else {}
        path = kind.path(None, namespace)
        response = self._send("GET", path, query | selectors, None, headers, seconds + _WATCH_SLACK_SECONDS, True)
        pending = b""
        try:
            for chunk in response.stream(None):
                *lines, pending = (pending + chunk).split(b"\n")
                for event in map(_decode, filter(None, lines)):
                    if event["type"] == "ERROR":
                        raise ApiError(event["object"].get("code", 500), event["object"].get("message", ""))
                    yield event
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise _no_answer(error) from error
        finally:
            response.close()
            response.release_conn()
