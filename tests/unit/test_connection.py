"""For each kind of kubeconfig entry, a server on loopback sees the same of podthaw as of the real kubectl."""

import base64
import json
import os
import select
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs

import pytest

from podthaw.api.record import format_time
from podthaw.errors import UnusableInput
from podthaw.kube import credentials, transport
from podthaw.kube.client import ApiError, Client
from scripts import tools
from tests.cluster.test_cluster_ca import CA, Certificate
from tests.support.socks import Socks

NAME = "api.localhost"  # never leaves this machine, and yet is no reason to skip a proxy


class Mirror(BaseHTTPRequestHandler):
    """Answers with who asked. It is also an identity provider, and a proxy that connects only to the server."""

    def do_GET(self):
        if self.path.endswith("/openid-configuration"):
            self.answer({"token_endpoint": f"{self.server.url}/token"})
            return
        subject = (self.connection.getpeercert() or {}).get("subject")
        self.answer({"authorization": self.headers["Authorization"], "certificate": subject and subject[0][0][1]})

    def do_POST(self):
        [used] = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["refresh_token"]
        self.server.seen.append(used)
        token = id_token(time.time() + 3600)
        self.answer({"access_token": "a", "token_type": "Bearer", "id_token": token, "refresh_token": f"after-{used}"})

    def do_CONNECT(self):
        self.server.seen.append((self.path, self.headers["Proxy-Authorization"]))
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with socket.create_connection(self.server.target) as server, suppress(OSError):
            while data := (ready := select.select([self.connection, server], [], [])[0][0]).recv(1 << 16):
                (server if ready is self.connection else self.connection).sendall(data)

    def answer(self, document):
        body = json.dumps(document).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def id_token(expiry):
    return "e30." + base64.urlsafe_b64encode(json.dumps({"exp": int(expiry)}).encode()).decode().rstrip("=") + ".c2ln"


def data(path):
    return base64.b64encode(path.read_bytes()).decode()


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pki")
    ca = Certificate(folder, "ca", None, *CA)
    server = Certificate(folder, "server", ca, f"subjectAltName=IP:127.0.0.1,DNS:{NAME}")
    return SimpleNamespace(ca=ca, server=server, ana=Certificate(folder, "ana", ca), bo=Certificate(folder, "bo", ca))


class Rig:
    def __init__(self, folder, pki, monkeypatch):
        self.folder, self.pki, self.monkeypatch, self.path = folder, pki, monkeypatch, folder / "config"
        self.server, self.proxy = (ThreadingHTTPServer(("127.0.0.1", 0), Mirror) for _ in range(2))
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pki.ca.path)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.verify_mode = ssl.CERT_OPTIONAL
        context.load_cert_chain(pki.server.path, pki.server.key)
        self.server.socket = context.wrap_socket(self.server.socket, server_side=True)
        self.port, self.proxy.target = self.server.server_port, self.server.server_address
        self.url = self.server.url = f"https://127.0.0.1:{self.port}"
        for one in (self.server, self.proxy):
            one.seen = []
            threading.Thread(target=one.serve_forever, args=(0.01,), daemon=True).start()

    def write(self, user=None, cluster=None):
        cluster = {"server": self.url, "certificate-authority": str(self.pki.ca.path)} | (cluster or {})
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "c", "user": user or {"token": "t"}}],
        }
        self.path.write_text(json.dumps(config))

    def client(self, user=None, cluster=None):
        self.write(user, cluster)
        return Client("tests", str(self.path))

    def kubectl(self):
        command = [tools.ensure("cluster") / "kubectl", f"--kubeconfig={self.path}", "get", "--raw", "/who"]
        return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    def both(self, user=None, cluster=None):
        ours = who(self.client(user, cluster))
        theirs = self.kubectl()
        assert theirs.returncode == 0, theirs.stderr
        assert tuple(json.loads(theirs.stdout).values()) == ours
        return ours

    def neither(self, cluster):
        with pytest.raises((ApiError, UnusableInput), match="certificate verify failed"):
            who(self.client(cluster=cluster))
        assert self.kubectl().returncode == 1

    def wait(self, seconds):
        later = time.time() + seconds
        self.monkeypatch.setattr(time, "time", lambda: later)

    def oidc(self, expiry, **more):
        config = {"idp-issuer-url": self.url, "idp-certificate-authority": str(self.pki.ca.path), "client-id": "i"}
        config |= {"client-secret": "s", "id-token": id_token(expiry), "refresh-token": "first"}
        return {"auth-provider": {"name": "oidc", "config": config | more}}

    def script(self, output):
        path = self.folder / "script"
        path.write_text(f"#!/bin/sh\ncat <<'EOF'\n{json.dumps(output)}\nEOF\n")
        path.chmod(0o755)
        return str(path)


def who(client):
    return tuple(client.request("GET", "/who").values())


@pytest.fixture(autouse=True)
def no_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def with_package(tmp_path, pki, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    rig = Rig(tmp_path, pki, monkeypatch)
    yield rig
    for server in (rig.server, rig.proxy):
        server.shutdown()
        server.server_close()


@pytest.fixture
def rig(with_package, monkeypatch):
    """As in the bare command, the kubernetes package cannot be imported."""
    for name in {"kubernetes", *(name for name in sys.modules if name.startswith("kubernetes."))}:
        monkeypatch.setitem(sys.modules, name, None)
    return with_package


def test_a_token_and_a_password(rig):
    assert rig.both({"token": "t"}, {"server": f"{rig.url}/"}) == ("Bearer t", None)
    assert rig.both({"username": "ana", "password": "a:b"}) == ("Basic YW5hOmE6Yg==", None)


def test_a_token_file_is_read_again_and_may_be_missing_for_a_while(rig):
    file = rig.folder / "token"
    with pytest.raises(UnusableInput, match=str(file)):
        rig.client({"tokenFile": "token"})
    file.write_text("one\n")
    assert rig.both({"tokenFile": "token"}) == ("Bearer one", None)
    client = rig.client({"tokenFile": "token"})
    for change, token in ((file.unlink, "one"), (file.touch, "one"), (lambda: file.write_text("two"), "two")):
        change()
        rig.wait(61)
        assert who(client) == (f"Bearer {token}", None)


def test_certificates_as_files_or_data(rig, pki):
    files = {"client-certificate": str(pki.ana.path), "client-key": str(pki.ana.key)}
    assert rig.both(files) == (None, "ana")
    assert rig.both(files | {"token": "t"}) == ("Bearer t", "ana")
    assert rig.both({"client-certificate": str(pki.bo.path), "client-key-data": data(pki.bo.key)}) == (None, "bo")
    bundle = base64.b64encode("# Főtanúsítvány\n".encode() + pki.ca.path.read_bytes() * 200).decode()
    assert rig.both(cluster={"certificate-authority": None, "certificate-authority-data": bundle})
    with pytest.raises(UnusableInput, match=r"gone\.key"):
        rig.client(files | {"client-key": "gone.key"})


@pytest.mark.parametrize("is_linux", [True, False])
def test_a_key_is_not_left_on_disk(rig, pki, monkeypatch, is_linux):
    folder = rig.folder / "temporary"
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    if not is_linux:  # on Linux the folder need not even exist
        monkeypatch.delattr(os, "memfd_create")
        folder.mkdir()
    user = {"client-certificate-data": data(pki.ana.path), "client-key-data": data(pki.ana.key)}
    assert rig.both(user) == (None, "ana")
    with pytest.raises(UnusableInput, match="KEY_VALUES_MISMATCH"):
        rig.client(user | {"client-key-data": data(pki.bo.key)})
    assert not list(folder.glob("*"))


def test_a_plugins_certificate_is_renewed(rig, pki):
    def issue(certificate):
        status = {"clientCertificateData": certificate.path.read_text(), "clientKeyData": certificate.key.read_text()}
        status["expirationTimestamp"] = format_time(time.time() + 200)
        return rig.script(version | {"kind": "ExecCredential", "status": status})

    version = {"apiVersion": "client.authentication.k8s.io/v1"}
    user = {"exec": version | {"command": issue(pki.ana), "interactiveMode": "Never"}}
    assert rig.both(user) == (None, "ana")
    client = rig.client(user)
    issue(pki.bo)
    assert who(client) == (None, "ana")
    rig.wait(201)
    assert who(client) == (None, "bo")


@pytest.mark.filterwarnings("ignore:Unverified HTTPS request")
def test_the_servers_name_and_ca_are_checked_unless_that_is_turned_off(rig):
    assert rig.both(cluster={"server": f"https://localhost:{rig.port}", "tls-server-name": NAME})
    rig.neither({"server": f"https://localhost:{rig.port}"})
    rig.neither({"tls-server-name": "other.localhost"})
    for skip in (None, False, "false"):
        rig.neither({"certificate-authority": None, "insecure-skip-tls-verify": skip})
    assert rig.both(cluster={"certificate-authority": None, "insecure-skip-tls-verify": True})


def test_the_systems_cas_serve_only_where_the_kubeconfig_has_none(rig, pki, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(pki.ca.path))
    assert rig.both(cluster={"certificate-authority": None})
    rig.neither({"certificate-authority": str(pki.ana.path)})


def test_on_macos_a_python_with_no_cas_takes_the_systems_file(rig, pki, monkeypatch):
    monkeypatch.setattr(transport, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(transport, "_MACOS_CA_FILE", pki.ca.path)
    monkeypatch.setenv("SSL_CERT_DIR", str(rig.folder / "none"))
    monkeypatch.setenv("SSL_CERT_FILE", str(pki.ana.path))
    rig.neither({"certificate-authority": None})
    monkeypatch.setenv("SSL_CERT_FILE", str(rig.folder / "none"))
    assert who(rig.client(cluster={"certificate-authority": None}))


@pytest.mark.parametrize(
    ("login", "header"), [("", None), ("ana:p%40ss%C3%A9@", "Basic " + base64.b64encode("ana:p@ssé".encode()).decode())]
)
def test_a_proxy_from_the_kubeconfig_or_the_environment(rig, monkeypatch, login, header):
    address, cluster = f"{login}127.0.0.1:{rig.proxy.server_port}", {"server": f"https://{NAME}:{rig.port}"}
    monkeypatch.setenv("HTTPS_PROXY", address)
    assert rig.both(cluster=cluster) == ("Bearer t", None)
    monkeypatch.setenv("NO_PROXY", "*")
    assert rig.both(cluster=cluster | {"proxy-url": f"http://{address}"}) == ("Bearer t", None)
    assert rig.proxy.seen == [(f"{NAME}:{rig.port}", header)] * 4


def test_a_socks_proxy_with_a_password(rig):
    proxy = Socks(rig.port)
    try:
        url = proxy.url.replace("//", "//ana:p%40ss@")
        assert rig.both(cluster={"server": f"https://{NAME}:{rig.port}", "proxy-url": url})
    finally:
        proxy.stop()
    assert proxy.names == [NAME] * 2 and proxy.logins == [b"\1\3ana\4p@ss"] * 2


@pytest.mark.parametrize("scheme", ["http", "socks5", "ftp"])
def test_a_bad_proxy_url_is_refused_without_its_password(rig, scheme):
    with pytest.raises(UnusableInput) as refused:
        rig.client(cluster={"proxy-url": f"{scheme}://ana:hunter2@127.0.0.1:99999"})
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize(
    ("server", "exempting", "not_exempting"),
    [
        ("10.1.2.3:6443", ["*", "a, 10.0.0.0/8", "10.1.2.3", "10.1.2.3:6443"], ["", ",", "10.2.0.0/16", "10.1.2.3:1"]),
        ("[fd00::1]:6443", ["fd00::/8", "fd00::1", "[fd00::1]:6443"], ["10.0.0.0/8", "fd00::2"]),
        ("API.corp.test:443", ["corp.test", ".CORP.test", "api.corp.test:443"], ["orp.test", "api", "0.0.0.0/0"]),
    ],
)
def test_no_proxy(monkeypatch, server, exempting, not_exempting):
    from kubernetes.client.rest import should_bypass_proxies

    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:1")
    for rules in exempting + not_exempting:
        monkeypatch.setenv("NO_PROXY", rules)
        is_direct = transport.choose_proxy({"server": f"https://{server}"}, in_pod=False) is None
        assert is_direct == (rules in exempting) == should_bypass_proxies(f"https://{server}", rules), rules


def test_all_proxy_counts_only_in_a_pod(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "http://127.0.0.1:1")
    chosen = [transport.choose_proxy({"server": f"https://{NAME}"}, in_pod) for in_pod in (False, True)]
    assert chosen == [None, "http://127.0.0.1:1"]


def test_a_valid_id_token_needs_no_extra_and_an_expired_one_says_what_to_do(rig):
    expiry = time.time() + 60
    assert rig.both(rig.oidc(expiry)) == (f"Bearer {id_token(expiry)}", None)
    client = rig.client(rig.oidc(expiry))
    rig.wait(60)
    with pytest.raises(UnusableInput, match=r"^renewing the kubeconfig's expired oidc token needs the extra oidc.*\["):
        who(client)
    with pytest.raises(UnusableInput, match="no refresh-token"):
        rig.client(rig.oidc(expiry, **{"refresh-token": ""}))
    with pytest.raises(UnusableInput, match="no id-token"):
        rig.client(rig.oidc(expiry, **{"id-token": None}))


def test_an_expired_id_token_is_renewed_with_the_latest_refresh_token(with_package):
    rig, expired = with_package, time.time() - 7200
    rig.wait(-3600)  # the package goes by the real time
    client = rig.client(rig.oidc(expired))
    assert who(client) == (f"Bearer {id_token(time.time() + 3600)}", None) and rig.server.seen == ["first"]
    rig.wait(3600)
    assert who(client) == (f"Bearer {id_token(time.time() + 3600)}", None)
    assert rig.server.seen == ["first", "after-first"]


def test_a_gcp_token_is_used_until_it_expires_and_then_renewed_by_its_command(with_package):
    rig, now = with_package, time.time()
    command = rig.script({"credential": {"access_token": "new", "token_expiry": format_time(now + 3600)}})
    for expiry, token in ((now + 60, "old"), (now - 60, "new")):
        config = {"access-token": "old", "expiry": format_time(expiry), "cmd-path": command}
        assert who(rig.client({"auth-provider": {"name": "gcp", "config": config}})) == (f"Bearer {token}", None)


def test_the_bare_command_uses_a_pods_service_account(rig, pki, monkeypatch):
    monkeypatch.setattr(credentials, "_SERVICE_ACCOUNT", str(rig.folder))
    monkeypatch.setenv("KUBECONFIG", str(rig.folder / "none"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(rig.port))
    for name, text in (("token", "one"), ("ca.crt", pki.ca.path.read_text())):
        with pytest.raises(UnusableInput, match=str(rig.folder / name)):
            Client("tests")
        (rig.folder / name).write_text(text)
    client = Client("tests")
    assert who(client) == ("Bearer one", None)
    (rig.folder / "token").write_text("two")
    rig.wait(61)
    assert who(client) == ("Bearer two", None)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
    assert Client("tests").server == f"https://[::1]:{rig.port}"


def test_an_issuer_with_no_ca_in_the_kubeconfig_must_be_trusted_by_the_system(with_package, monkeypatch):
    rig, user = with_package, with_package.oidc(time.time() - 7200)
    ca = user["auth-provider"]["config"].pop("idp-certificate-authority")
    with pytest.raises(UnusableInput, match=r"openid-configuration.*CERTIFICATE_VERIFY_FAILED"):
        rig.client(user)
    monkeypatch.setenv("SSL_CERT_FILE", ca)
    who(rig.client(user))
    assert rig.server.seen == ["first"]
