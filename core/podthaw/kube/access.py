"""Who may read /metrics: a TokenReview says who holds a token, and a SubjectAccessReview whether they may.

This follows controller-runtime's secure metrics, and its cache times. Two things go beyond it:

- Any pod can send made-up tokens to every node, so reviews of unknown tokens are rate limited. A token that was
  allowed is outside those limits and has a cache of its own, so no flood can push a working scraper out.
- Metrics are needed most while the API server is down. A token that was allowed then stays allowed for an hour after
  its last review. Any other token is refused.
"""

import base64
import hashlib
import logging
import re
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple, TypeVar

import msgspec

from podthaw.api.record import Json
from podthaw.kube.client import ApiError, Client
from podthaw.text import clip, printable

log = logging.getLogger(__name__)

AUDIENCE = "podthaw"  # a token for this audience is of no use at the API server
TOKEN_SECONDS = 60
ALLOW_SECONDS = 300
DENY_SECONDS = 30
OUTAGE_SECONDS = 3600
MAX_CACHED = 1024  # entries in each cache
_RETRY_SECONDS = 10  # after a review that got no answer
_REVIEW_SECONDS = 4  # both reviews fit in the 10 s that Prometheus gives a scrape
_SUSPECT_SECONDS = 600
_MAX_WAITING = 32  # half of the port's connections, so that an API server that hangs leaves room for the probes
_TOKEN_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"
_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"

_K = TypeVar("_K")
_V = TypeVar("_V")


class _RateLimit:
    def __init__(self, burst: int, per_second: float, now: float) -> None:
        self._burst = burst
        self._per_second = per_second
        self._left = float(burst)
        self.used_at = now

    def take(self, now: float) -> bool:
        self._left = min(self._burst, self._left + (now - self.used_at) * self._per_second)
        self.used_at = now
        if self._left < 1:
            return False
        self._left -= 1
        return True


class _Allowed(NamedTuple):
    authorized_at: float
    until: float


class _Refused(NamedTuple):
    status: HTTPStatus
    until: float


class _Claims(msgspec.Struct):
    aud: str | list[str] = ""


def _cache_put(cache: dict[_K, _V], key: _K, value: _V) -> None:
    """A full cache forgets the entry that was written longest ago."""
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > MAX_CACHED:
        del cache[next(iter(cache))]


def _claims_our_audience(token: str) -> bool:
    """Reads the token unverified, only to choose what to ask. The API server checks the signature and the audience."""
    try:
        _, payload, _ = token.split(".")
        audiences = msgspec.json.decode(base64.urlsafe_b64decode(payload + "=="), type=_Claims).aud
    except (ValueError, msgspec.DecodeError, RecursionError):
        return False
    return AUDIENCE in ([audiences] if isinstance(audiences, str) else audiences)


class MetricsAccess:
    def __init__(
        self, client: Client, is_open: Callable[[], bool], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._client = client
        self._is_open = is_open
        self._clock = clock
        self._lock = threading.Lock()
        # Tokens are kept only as their SHA-256.
        self._allowed: dict[bytes, _Allowed] = {}
        self._refused: dict[bytes, _Refused] = {}
        self._in_review: dict[bytes, threading.Event] = {}
        self._waiting = 0  # requests that wait for a review
        self._suspects: dict[str, _RateLimit] = {}  # the addresses whose last unknown token was not allowed
        self._first_tries = _RateLimit(20, 0.5, clock())
        self._further_tries = _RateLimit(20, 0.5, clock())

    def is_open(self) -> bool:
        return self._is_open()

    def check(self, token: str, address: str) -> HTTPStatus:
        if not re.fullmatch("[!-~]+", token):
            return HTTPStatus.UNAUTHORIZED
        key = hashlib.sha256(token.encode()).digest()
        with self._lock:
            if status := self._cached(key):
                return status
            in_review = self._in_review.get(key)
            known = key in self._allowed
            if not known and (self._waiting >= _MAX_WAITING or not (in_review or self._may_review(address))):
                return HTTPStatus.TOO_MANY_REQUESTS
            self._waiting += 1
            if not in_review:
                self._in_review[key] = threading.Event()
        try:
            if in_review:
                in_review.wait()
            else:
                self._review(token, key)
        finally:
            with self._lock:
                self._waiting -= 1
                if not in_review:
                    self._in_review.pop(key).set()
        with self._lock:
            status = self._cached(key) or HTTPStatus.SERVICE_UNAVAILABLE
            if status == HTTPStatus.OK and not known:
                self._suspects.pop(address, None)
            return status

    def _cached(self, key: bytes) -> HTTPStatus | None:
        now = self._clock()
        if (allowed := self._allowed.get(key)) and now < allowed.until:
            return HTTPStatus.OK
        if (refused := self._refused.get(key)) and now < refused.until:
            return refused.status
        return None

    def _may_review(self, address: str) -> bool:
        """An address's first try draws on a separate limit, so that a flood from others leaves a new scraper its turn."""
        now = self._clock()
        own_limit = self._suspects.get(address)
        if own_limit and now - own_limit.used_at < _SUSPECT_SECONDS:
            return own_limit.take(now) and self._further_tries.take(now)
        if not self._first_tries.take(now):
            return False
        _cache_put(self._suspects, address, _RateLimit(10, 0.1, now))
        return True

    def _review(self, token: str, key: bytes) -> None:
        """Asks the API server about the token, and caches the answer."""
        before = self._allowed.get(key)
        try:
            answer = self._ask(token, before)
        except ApiError as error:
            log.warning("Cannot check a token for /metrics: %s", clip(printable(str(error)), 400))
            now = self._clock()
            if before and now < before.authorized_at + OUTAGE_SECONDS:
                answer = before._replace(until=now + _RETRY_SECONDS)
            else:
                answer = _Refused(HTTPStatus.SERVICE_UNAVAILABLE, now + _RETRY_SECONDS)
        with self._lock:
            if isinstance(answer, _Allowed):
                _cache_put(self._allowed, key, answer)
            else:
                self._allowed.pop(key, None)
                _cache_put(self._refused, key, answer)

    def _ask(self, token: str, before: _Allowed | None) -> _Allowed | _Refused:
        user = self._authenticate(token)
        now = self._clock()
        if user is None:
            return _Refused(HTTPStatus.UNAUTHORIZED, now + DENY_SECONDS)
        if before and now < (expires_at := before.authorized_at + ALLOW_SECONDS):
            return before._replace(until=min(now + TOKEN_SECONDS, expires_at))
        if self._authorize(user):
            return _Allowed(now, now + TOKEN_SECONDS)
        name = clip(printable(user.get("username", "")), 200)
        log.warning("Refused /metrics to %s. To allow it, bind it to the ClusterRole podthaw-metrics", name)
        return _Refused(HTTPStatus.FORBIDDEN, now + DENY_SECONDS)

    def _authenticate(self, token: str) -> Json | None:
        audiences = [AUDIENCE] if _claims_our_audience(token) else []  # none means the API server's own
        status = self._post(_TOKEN_REVIEWS, {"token": token, "audiences": audiences})
        if status.get("authenticated") is not True or not set(audiences) <= set(status.get("audiences", ())):
            return None
        user: Json = status.get("user", {})
        return user

    def _authorize(self, user: Json) -> bool:
        spec = {
            "user": user.get("username"),
            "uid": user.get("uid"),
            "groups": user.get("groups"),
            "extra": user.get("extra"),
            "nonResourceAttributes": {"path": "/metrics", "verb": "get"},
        }
        return self._post(_ACCESS_REVIEWS, spec).get("allowed") is True

    def _post(self, path: str, spec: Json) -> Json:
        review = self._client.slow_request("POST", path, {"spec": spec}, "application/json", _REVIEW_SECONDS)
        status: Json = review.get("status", {})
        return status
