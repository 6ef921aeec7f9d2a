"""Gets and renews the credentials of a kubeconfig's user, or of a pod's service account.

The kubernetes package is several times the size of the rest of the command, so only the extras have it, and it is imported
on use: for the service account, and to renew the token of a legacy `auth-provider` entry.
"""

import base64
import json
import math
import os
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import util
from pathlib import Path

import urllib3

from podthaw.api.record import Json, parse_time
from podthaw.errors import UnusableInput
from podthaw.extras import require_extra
from podthaw.kube.kubeconfig import Credential, run_credential_plugin

_STATIC_CREDENTIALS = {"token", "tokenFile", "username", "client-certificate", "client-certificate-data"}
_MIN_CREDENTIAL_SECONDS = 10  # for an issuer whose clock says that everything has expired
_EARLY_RENEWAL_SECONDS = 10  # of an auth-provider's token, as in kubectl
_TOKEN_FILE_SECONDS = 60  # as in kubectl
_SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


def authorization(user: Json) -> dict[str, str]:
    if user.get("token"):
        return {"Authorization": f"Bearer {user['token']}"}
    if "username" in user and "password" in user:
        return urllib3.make_headers(basic_auth=f"{user['username']}:{user['password']}")
    return {}


def _cached_token(provider: Json) -> tuple[str | None, float]:
    """The token in an auth-provider entry, and when to renew it."""
    config = provider.get("config") or {}
    if provider.get("name") == "gcp":
        if "access-token" not in config:
            return None, 0
        expiry = parse_time(str(config["expiry"])) if "expiry" in config else math.inf
        return config["access-token"], expiry - _EARLY_RENEWAL_SECONDS
    if provider.get("name") == "oidc" and config:
        if config.get("id-token") is None:
            raise UnusableInput("the kubeconfig's auth-provider has no id-token. Run any kubectl command, or log in")
        with suppress(ValueError):  # not a JWT, so the user's other credentials serve
            _, claims, _ = config["id-token"].split(".")
            expiry = json.loads(base64.urlsafe_b64decode(claims + "==")).get("exp") or math.inf
            return config["id-token"], expiry - _EARLY_RENEWAL_SECONDS
    return None, math.inf


def _renew_in_place(provider: Json) -> None:
    """The new tokens go into `provider`, and not into the kubeconfig file."""
    if provider["name"] == "oidc" and not provider["config"].get("refresh-token"):
        raise UnusableInput("the kubeconfig's id-token has expired, and it has no refresh-token. Log in again")
    require_extra("oidc", f"renewing the kubeconfig's expired {provider['name']} token")
    import certifi
    from kubernetes.client import Configuration
    from kubernetes.config import load_kube_config_from_dict

    # With no CA, the package would take anyone's word for where to send the refresh token.
    provider["config"].setdefault("idp-certificate-authority", ssl.get_default_verify_paths().cafile or certifi.where())
    only_the_provider = {
        "contexts": [{"name": "chosen", "context": {"cluster": "chosen", "user": "chosen"}}],
        "clusters": [{"name": "chosen", "cluster": {}}],
        "users": [{"name": "chosen", "user": {"auth-provider": provider}}],
    }
    load_kube_config_from_dict(only_the_provider, "chosen", Configuration(), persist_config=False)


class KubeconfigUser:
    def __init__(self, cluster: Json, user: Json) -> None:
        self._cluster = cluster
        self._user = user
        self._token_from_file = ""

    def credential(self) -> Credential:
        user, expires_at = self._fetch()
        return Credential(user, max(expires_at, time.time() + _MIN_CREDENTIAL_SECONDS))

    def _fetch(self) -> Credential:
        user = self._user
        if "exec" in user and not _STATIC_CREDENTIALS & user.keys():
            return run_credential_plugin(user["exec"], self._cluster)
        if provider := user.get("auth-provider"):
            if _cached_token(provider)[1] <= time.time():
                _renew_in_place(provider)
            token, expires_at = _cached_token(provider)
            if token:
                return Credential(user | {"token": token}, expires_at)
        if "tokenFile" in user and "token" not in user:
            return Credential(user | {"token": self._read_token_file()}, time.time() + _TOKEN_FILE_SECONDS)
        return Credential(user, math.inf)

    def _read_token_file(self) -> str:
        """While the file is being replaced, and is missing or empty, the last token serves."""
        try:
            self._token_from_file = Path(self._user["tokenFile"]).read_text().strip() or self._token_from_file
        except OSError:
            if not self._token_from_file:
                raise
        return self._token_from_file


def service_account() -> tuple[Json, Callable[[], Credential]]:
    """The pod's cluster, as a kubeconfig would hold it, and what gives the credentials for it."""
    if not util.find_spec("kubernetes"):  # the bare command, as in a CI job
        host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT")
        if not host or not port:
            raise ValueError("KUBERNETES_SERVICE_HOST or KUBERNETES_SERVICE_PORT is not set")
        server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
        cluster = {"server": server, "certificate-authority": f"{_SERVICE_ACCOUNT}/ca.crt"}
        return cluster, KubeconfigUser(cluster, {"tokenFile": f"{_SERVICE_ACCOUNT}/token"}).credential

    from kubernetes.client import Configuration
    from kubernetes.config import load_incluster_config

    settings = Configuration()
    load_incluster_config(settings)

    def credential() -> Credential:
        """It expires at once, since the package decides when to read the token again."""
        return Credential({"token": settings.get_api_key_with_prefix("BearerToken").partition(" ")[2]}, 0)

    return {"server": settings.host, "certificate-authority": settings.ssl_ca_cert}, credential
