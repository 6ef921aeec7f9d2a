"""Sends JSON requests to the API server.

The kubernetes package's generated API classes are not used: they double the process's memory and decode every field.
Lists and watches are decoded as they arrive, so memory follows the largest object.

Every failure is an ApiError. The client does not retry, but it obeys Retry-After for later writes. It also follows the
server's clock, and remembers which writes the server refuses, for the health report.
"""

import json
import os
import re
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode

import msgspec
import urllib3

from podthaw.api.health import RefusedWrite
from podthaw.api.kinds import Kind
from podthaw.api.record import HOME_VARIABLE, NAMESPACE, Json
from podthaw.errors import first_line
from podthaw.json_input import JsonStream
from podthaw.kube.connection import Connection, Impersonation
from podthaw.masking import mask
from podthaw.text import clip, printable

T = TypeVar("T")

_PAGE_SIZE = 500
_METADATA = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1"
_WATCH_SLACK_SECONDS = 10
_CHUNK = 1 << 14  # the parser holds all the events of a chunk, which take over ten times its size
_NOT_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_LOW_PRIORITY = {"podusages", "nodeusages", "podsnapshots"}  # writes of these pause after any Retry-After
_REVIEWS = {"tokenreviews", "subjectaccessreviews"}  # posted, but never stored, so no part of the write budget
_CLOCK_TOLERANCE_SECONDS = 3  # the Date header has whole seconds, and takes time to arrive

_REFUSAL_TTL_SECONDS = 180  # longer than any writer waits to try again
_MAX_REFUSALS = 256
_MAX_REFUSALS_SHOWN = 8
_MIN_TRIES_IF_TRANSIENT = 3  # a busy or failing server refuses anything now and then


def resource_of(path: str) -> tuple[str, str | None]:
    """The plural and the namespace in an API path."""
    parts = path.split("/")[3 if path.startswith("/api/") else 4 :]
    if len(parts) > 2 and parts[0] == "namespaces":
        return parts[2], parts[1]
    return next(iter(parts), ""), None


class _Refusal(NamedTuple):
    at: float
    code: int
    message: str
    tries: int


class Refusals:
    """Remembers which writes the API server refuses, for as long as it does."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_request: dict[tuple[str, str], _Refusal] = {}

    def accepted(self, method: str, path: str) -> None:
        with self._lock:
            self._by_request.pop((method, path), None)

    def refused(self, method: str, path: str, code: int, message: str) -> None:
        # Races with a deletion are ordinary, and a refused action on a pod is reported in its StuckPod.
        if code in (404, 409) or "being terminated" in message or resource_of(path)[0] == "pods":
            return
        with self._lock:
            earlier = self._by_request.pop((method, path), None)
            tries = earlier.tries + 1 if earlier else 1
            self._by_request[method, path] = _Refusal(time.monotonic(), code, clip(printable(message), 400), tries)
            if len(self._by_request) > _MAX_REFUSALS:
                del self._by_request[next(iter(self._by_request))]

    def current(self) -> list[RefusedWrite]:
        """The lasting refusals: one for each resource and namespace, with the latest reason."""
        found: dict[tuple[str, str | None], RefusedWrite] = {}
        with self._lock:
            oldest = time.monotonic() - _REFUSAL_TTL_SECONDS
            self._by_request = {key: refusal for key, refusal in self._by_request.items() if refusal.at > oldest}
            for (_, path), refusal in self._by_request.items():
                key = resource, namespace = resource_of(path)
                tries = refusal.tries + (found[key].count if key in found else 0)
                found[key] = RefusedWrite(resource, refusal.code, refusal.message, tries, namespace)
        lasting = [w for w in found.values() if w.count >= _MIN_TRIES_IF_TRANSIENT or (w.code < 500 and w.code != 429)]
        return sorted(lasting, key=lambda write: (write.resource, write.namespace or ""))[:_MAX_REFUSALS_SHOWN]


class ApiError(Exception):
    """The server's refusal, or with status 0, no answer."""

    def __init__(self, status: int, message: str, retry_after: float = 0) -> None:
        super().__init__(mask(message))  # a webhook or a policy can quote anything
        self.status = status
        self.retry_after = retry_after

    @property
    def about_one_object(self) -> bool:
        """Whether requests for other objects may well succeed."""
        return self.status in (400, 403, 404, 409, 413, 422)

    @property
    def may_be_about_one_object(self) -> bool:
        """A webhook that cannot be reached gives 500, also where it guards only one namespace."""
        return self.about_one_object or self.status == 500


def _error_from(response: urllib3.BaseHTTPResponse) -> ApiError:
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


def _encode(body: object) -> bytes:
    """The API server parses an apply as YAML, which refuses or folds some characters that JSON takes as they are."""
    try:
        data = msgspec.json.encode(body)
    except UnicodeEncodeError:  # a path with bytes that are not UTF-8
        data = re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(body, ensure_ascii=False)).encode()
    if data.isascii() and b"\x7f" not in data:
        return data
    return _NOT_YAML.sub(lambda match: f"\\u{ord(match[0]):04x}", data.decode()).encode()


class _RawPage(msgspec.Struct):
    metadata: Json
    items: list[msgspec.Raw] | None = None


class Client:
    def __init__(
        self,
        agent: str,
        path: str | None = None,
        context: str | None = None,
        timeout: float = 15,
        impersonation: Impersonation | None = None,
    ) -> None:
        self._connection = Connection(path, context, impersonation or Impersonation())
        self.agent = agent
        self._timeout = timeout
        self.refusals = Refusals()
        self._paused_until: dict[str, float] = {}  # by resource
        self.on_write: Callable[[str], None] = lambda path: None
        self._server_clock: tuple[str, float] | None = None  # the last Date header, and our monotonic time then
        self.server = self._connection.server
        self.namespace = self._connection.namespace  # the context's
        self.home = os.environ.get(HOME_VARIABLE) or NAMESPACE  # the namespace that podthaw is installed in

    def connection(self) -> Json:
        """The present credentials, in the terms of kopf's ConnectionInfo."""
        scheme, _, token = self._connection.headers().get("Authorization", "").partition(" ")
        return {"server": self.server, "scheme": scheme or None, "token": token or None}

    def tls_context(self) -> ssl.SSLContext:
        """A new one with the cluster's CA and our client certificate, for kopf."""
        return self._connection.tls_context()

    def now(self) -> float:
        """The time by the API server's clock, which every timestamp that podthaw writes or judges follows."""
        local = time.time()
        if self._server_clock is None or not (fields := parsedate_tz(self._server_clock[0])):
            return local
        server = mktime_tz(fields) + 0.5 + time.monotonic() - self._server_clock[1]
        return local if abs(server - local) < _CLOCK_TOLERANCE_SECONDS else server

    def now_for_expiry(self) -> float:
        """The earlier of the API server's time and ours, so that one clock that is ahead deletes nothing."""
        return min(self.now(), time.time())

    def pause_seconds(self, resource: str) -> float:
        """How much longer the API server has asked us not to write this resource."""
        return max(0, self._paused_until.get(resource, 0) - time.monotonic())

    def _send(
        self, method: str, path: str, query: Json, body: object, headers: dict[str, str], timeout: float, stream: bool
    ) -> urllib3.BaseHTTPResponse:
        if method != "GET":
            resource = resource_of(path)[0]
            if pause := self.pause_seconds(resource):
                raise ApiError(429, "the API server asked for a pause", pause)
            if resource not in _REVIEWS:
                self.on_write(path)
        sent = self._connection.headers()
        sent.update({"User-Agent": self.agent, "Accept": "application/json", **headers})
        url = self.server + path
        if parameters := urlencode({key: value for key, value in query.items() if value is not None}):
            url += f"?{parameters}"
        try:
            response: urllib3.BaseHTTPResponse = self._connection.pool.urlopen(
                method,
                url,
                body=None if body is None else _encode(body),
                headers=sent,
                timeout=urllib3.Timeout(connect=min(self._timeout, 5), read=timeout),
                retries=False,
                preload_content=not stream,
            )
            if date := response.headers.get("Date"):
                self._server_clock = date, time.monotonic()
            if response.status < 300:
                self.refusals.accepted(method, path)
                return response
            refusal = _error_from(response)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise _no_answer(error) from error
        if refusal.retry_after:
            self._paused_until |= dict.fromkeys(
                (resource_of(path)[0], *_LOW_PRIORITY), time.monotonic() + refusal.retry_after
            )
        if method != "GET":
            self.refusals.refused(method, path, refusal.status, str(refusal))
        try:
            raise refusal
        finally:
            del refusal  # its traceback holds this frame, and that cycle would keep the callers' locals alive

    def request(
        self, method: str, path: str, body: object = None, content_type: str = "application/json", **query: object
    ) -> Json:
        return self.slow_request(method, path, body, content_type, self._timeout, **query)

    def slow_request(
        self, method: str, path: str, body: object, content_type: str, seconds: float, **query: object
    ) -> Json:
        return _decode(self._send(method, path, query, body, {"Content-Type": content_type}, seconds, False).data)

    def _none_on_status(self, status: int, call: Callable[[], Json]) -> Json | None:
        try:
            return call()
        except ApiError as error:
            if error.status == status:
                return None
            raise

    def get(self, kind: Kind, name: str, namespace: str | None = None) -> Json | None:
        return self._none_on_status(404, lambda: self.request("GET", kind.path(name, namespace)))

    def get_metadata(self, kind: Kind, name: str, namespace: str | None) -> Json | None:
        path, headers = kind.path(name, namespace), {"Accept": _METADATA.format("")}
        return self._none_on_status(
            404, lambda: _decode(self._send("GET", path, {}, None, headers, self._timeout, False).data)
        )

    def get_text(self, path: str, seconds: float, **query: object) -> str:
        return self._send("GET", path, query, None, {"Accept": "*/*"}, seconds, False).data.decode(errors="replace")

    def create(self, kind: Kind, document: Json) -> Json | None:
        """None if it exists already."""
        path = kind.path(namespace=document["metadata"].get("namespace"))
        return self._none_on_status(409, lambda: self.request("POST", path, document, fieldManager=self.agent))

    def replace(self, kind: Kind, document: Json) -> Json:
        metadata = document["metadata"]
        return self.request(
            "PUT", kind.path(metadata["name"], metadata.get("namespace")), document, fieldManager=self.agent
        )

    def apply(self, kind: Kind, document: Json, subresource: str = "") -> Json:
        """Server-side apply: what this program set before and leaves out now is removed."""
        metadata = document["metadata"]
        path = kind.path(metadata["name"], metadata.get("namespace"))
        if subresource:
            path += f"/{subresource}"
        return self.request(
            "PATCH", path, document, "application/apply-patch+yaml", fieldManager=self.agent, force="true"
        )

    def merge(self, kind: Kind, name: str, namespace: str | None, patch: Json) -> Json:
        path = kind.path(name, namespace)
        return self.request("PATCH", path, patch, "application/merge-patch+json", fieldManager=self.agent)

    def delete(self, kind: Kind, name: str, namespace: str | None, uid: str, grace: int | None = None) -> None:
        options: Json = {"preconditions": {"uid": uid}}
        if grace is not None:
            options["gracePeriodSeconds"] = grace
        self._none_on_status(404, lambda: self.request("DELETE", kind.path(name, namespace), options))

    def _page(self, path: str, query: Json, metadata_only: bool, page_fields: Json) -> Iterator[Json]:
        """A page's items, decoded as they arrive: 500 objects can be half a gigabyte, and the caller keeps little."""
        headers = {"Accept": _METADATA.format("List")} if metadata_only else {}
        response = self._send("GET", path, query, None, headers, self._timeout, True)
        try:
            for fields, items in JsonStream(response.stream(_CHUNK)).documents():
                if fields is None or page_fields:
                    raise ValueError("expected one object")
                yield from items
                page_fields.update(fields)
            if "metadata" not in page_fields:
                raise ValueError("expected a list")
        except ValueError as error:
            raise ApiError(0, "the answer is not a Kubernetes object") from error
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise _no_answer(error) from error
        finally:
            if not response.isclosed():  # type: ignore[attr-defined]
                response.close()  # half read, so the connection is of no more use
            response.release_conn()

    def streamed_pages(
        self, kind: Kind, namespace: str | None = None, metadata_only: bool = False, **selectors: object
    ) -> Iterator[tuple[Json, Iterator[Json]]]:
        """Each page as its own fields and its items. The fields are filled in once the items have been read."""
        query = {"limit": _PAGE_SIZE, **selectors}
        while query.get("continue") != "":
            page_fields: Json = {}
            yield page_fields, self._page(kind.path(None, namespace), query, metadata_only, page_fields)
            query["continue"] = page_fields["metadata"].get("continue", "")

    def items(
        self, kind: Kind, namespace: str | None = None, metadata_only: bool = False, **selectors: object
    ) -> Iterator[Json]:
        for _, items in self.streamed_pages(kind, namespace, metadata_only, **selectors):
            yield from items

    def _raw_page(self, path: str, query: Json) -> _RawPage:
        try:
            return msgspec.json.decode(
                self._send("GET", path, query, None, {}, self._timeout, False).data, type=_RawPage
            )
        except msgspec.DecodeError as error:
            raise ApiError(0, "the answer is not a Kubernetes object") from error

    def raw_items(self, kind: Kind, namespace: str | None = None, **selectors: object) -> Iterator[msgspec.Raw]:
        """Each object's JSON. Decoding that into a record is several times faster than `items`, which builds every field.

        The server makes the next page while the caller works on this one, so two pages' text is in memory.
        """
        path, query = kind.path(None, namespace), {"limit": _PAGE_SIZE, **selectors}
        page = self._raw_page(path, query)
        with ThreadPoolExecutor(1) as pool:
            while token := page.metadata.get("continue"):
                following = pool.submit(self._raw_page, path, query | {"continue": token, "resourceVersion": None})
                yield from page.items or ()
                page = following.result()
        yield from page.items or ()

    def records(self, kind: Kind, record: type[T], namespace: str | None = None, **selectors: object) -> Iterator[T]:
        return map(msgspec.json.Decoder(record).decode, self.raw_items(kind, namespace, **selectors))

    def watch(
        self, kind: Kind, namespace: str | None, metadata_only: bool, version: str, seconds: int, **selectors: object
    ) -> Iterator[Json]:
        """Events until the server ends the watch. If the connection dies silently, this raises soon after `seconds`."""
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


def is_allowed(client: Client, **attributes: str) -> bool:
    """Whether the user may do that, such as verb="list", resource="pods". It takes no right to ask."""
    review = {"spec": {"resourceAttributes": attributes}}
    answer = client.request("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
    return answer.get("status", {}).get("allowed") is True


def if_allowed(read: Callable[[], T]) -> T | None:
    """The result, or None if the API server answers 403. `read` must finish its requests before it returns."""
    try:
        return read()
    except ApiError as error:
        if error.status != 403:
            raise
        return None
