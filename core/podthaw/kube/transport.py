"""Makes the TLS context and the connection pool for a kubeconfig's cluster and user entries."""

import base64
import ipaddress
import ssl
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import getproxies_environment

import urllib3

from podthaw import pem
from podthaw.api.record import Json

_CA, _CERTIFICATE, _KEY = "certificate-authority", "client-certificate", "client-key"
_MACOS_CA_FILE = "/etc/ssl/cert.pem"
_POOL_SIZE = 16


def _tls_fields(cluster: Json, user: Json) -> dict[str, bytes | Path]:
    """The CA, the client certificate and its key, where given. Data in the kubeconfig wins over a file."""
    fields: dict[str, bytes | Path] = {}
    if cluster["server"].startswith("https"):
        for name, entry in ((_CA, cluster), (_CERTIFICATE, user), (_KEY, user)):
            if f"{name}-data" in entry:
                fields[name] = base64.b64decode(entry[f"{name}-data"])
            elif name in entry:
                fields[name] = Path(entry[name])
    return fields


def tls_versions(cluster: Json, user: Json) -> list[object]:
    """Changes when a certificate or a key does. Raises an OSError that names a missing file."""
    fields = _tls_fields(cluster, user).values()
    return [(one.stat().st_mtime_ns, one.stat().st_size) if isinstance(one, Path) else one for one in fields]


def _load_system_cas(context: ssl.SSLContext) -> None:
    context.load_default_certs()
    defaults = ssl.get_default_verify_paths()
    if sys.platform == "darwin" and not (defaults.cafile or defaults.capath):  # python.org's build comes with no CA
        context.load_verify_locations(_MACOS_CA_FILE)


def tls_context(cluster: Json, user: Json) -> ssl.SSLContext:
    """Checks the API server's certificate as kubectl does. Python's default context differs in two ways, by version:

    - From 3.13 it refuses a CA with no key identifiers, which older EKS and GKE clusters have.
    - Before 3.13 it refuses a CA file that holds only an intermediate.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # checks the chain and the name, without VERIFY_X509_STRICT
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.hostname_checks_common_name = False
    with ExitStack() as stack:
        paths = {
            name: field if isinstance(field, Path) else stack.enter_context(pem.as_file(field))
            for name, field in _tls_fields(cluster, user).items()
        }
        if cluster.get("insecure-skip-tls-verify") in (True, "true"):
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        elif _CA in paths:
            context.load_verify_locations(paths[_CA])
        else:
            _load_system_cas(context)
        if _CERTIFICATE in paths:
            context.load_cert_chain(paths[_CERTIFICATE], paths.get(_KEY))
    return context


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _is_exempt(server: SplitResult, rule: str) -> bool:
    """One entry of NO_PROXY: `*`, an address, a CIDR, or a host or domain, with or without a port."""
    host = server.hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(rule, strict=False)
    domain = "." + rule.lstrip(".")
    return rule == "*" or any(f".{name}".endswith(domain) for name in (host, server.netloc.lower()))


def choose_proxy(cluster: Json, in_pod: bool) -> str | None:
    """The kubeconfig's proxy, else the environment's. NO_PROXY is only about the latter, and ALL_PROXY only for a pod."""
    if not (proxy := cluster.get("proxy-url")):
        server, variables = urlsplit(cluster["server"]), getproxies_environment()
        proxy = variables.get(server.scheme) or (variables.get("all") if in_pod else None)
        rules = variables.get("no", "").lower().replace(",", " ").split()
        if not proxy or _is_loopback(server.hostname or "") or any(_is_exempt(server, rule) for rule in rules):
            return None
    if "://" not in proxy:
        return f"http://{proxy}"
    # kubectl lets a SOCKS proxy resolve the server's name, which is often known only behind it.
    return str(proxy).replace("socks5://", "socks5h://", 1)


def make_pool(cluster: Json, user: Json, proxy: str | None) -> urllib3.PoolManager:
    context = tls_context(cluster, user)
    options: Json = {
        "ssl_context": context,
        "cert_reqs": context.verify_mode,  # urllib3 sets it on the context again
        "server_hostname": cluster.get("tls-server-name"),
        "maxsize": _POOL_SIZE,
    }
    if not proxy:
        return urllib3.PoolManager(**options)
    if proxy.lower().startswith("socks"):
        from urllib3.contrib.socks import SOCKSProxyManager

        return SOCKSProxyManager(proxy, **options)
    if login := urllib3.util.parse_url(proxy).auth:  # make_headers encodes it as Latin-1 again
        options["proxy_headers"] = urllib3.make_headers(proxy_basic_auth=unquote(login, "latin-1"))
    return urllib3.ProxyManager(proxy, proxy_ssl_context=context, **options)
