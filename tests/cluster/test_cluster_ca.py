"""A cluster's CA that kubectl accepts is good for podthaw too: for its own client, for kopf's, and for a proxy."""

import json
import select
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import suppress

import pytest

from podthaw.api.kinds import CONFIG, NAMESPACES
from podthaw.kube.client import ApiError, Client
from tests.support.control_plane import Program
from tests.support.kube import Kube, dig, until

NO_IDENTIFIERS = ("subjectKeyIdentifier=none", "authorityKeyIdentifier=none")
CA = ("basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign")
SERVER = ("subjectAltName=IP:127.0.0.1",)


class Certificate:
    def __init__(self, folder, name, issuer, *extensions):
        self.path, self.key = folder / f"{name}.crt", folder / f"{name}.key"
        command = "openssl req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        command += f" -subj /CN={name} -keyout {self.key} -out {self.path}"
        command += f" -CA {issuer.path} -CAkey {issuer.key}" if issuer else ""
        subprocess.run([*command.split(), *(f"-addext={one}" for one in extensions)], check=True, capture_output=True)


def without_key_identifiers(folder):
    ca = Certificate(folder, "old", None, *CA, *NO_IDENTIFIERS)
    return ca, Certificate(folder, "server", ca, *SERVER, *NO_IDENTIFIERS)


def only_an_intermediate(folder):
    ca = Certificate(folder, "intermediate", Certificate(folder, "root", None, *CA), *CA)
    return ca, Certificate(folder, "server", ca, *SERVER)


class Front(socketserver.ThreadingTCPServer):
    """Stands before the API server with another certificate, or as an HTTPS proxy."""

    daemon_threads = True

    def __init__(self, plane, certificate, proxy=False):
        super().__init__(("127.0.0.1", 0), None)
        self.plane, self.proxy, self.url = plane, proxy, f"https://127.0.0.1:{self.server_address[1]}"
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.load_cert_chain(certificate.path, certificate.key)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def finish_request(self, request, _):
        with suppress(OSError), self.context.wrap_socket(request, server_side=True) as client:
            server = socket.create_connection(("127.0.0.1", self.plane.port))
            if self.proxy:
                client.recv(1 << 16)
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                trust = ssl.create_default_context(cafile=self.plane.ca)
                server = trust.wrap_socket(server, server_hostname="127.0.0.1")
            with server:
                while True:
                    for source in select.select([client, server], [], [])[0]:
                        source.setblocking(False)  # what arrived may be a session ticket, and no data
                        with suppress(ssl.SSLWantReadError):
                            if not (data := source.recv(1 << 16)):
                                return
                            target = server if source is client else client
                            target.setblocking(True)
                            target.sendall(data)

    def stop(self):
        self.shutdown()
        self.server_close()


def kubeconfig(plane, server, ca, token=None, client=None, **cluster):
    path = plane.kubeconfig(token or plane.admin_token, server)
    config = json.loads(path.read_text())
    config["clusters"][0]["cluster"] |= {"certificate-authority": str(ca), **cluster}
    if client:
        config["users"][0]["user"] |= {"client-certificate": str(client.path), "client-key": str(client.key)}
    path.write_text(json.dumps(config))
    return path


def assert_both_connect(path):
    kube = Kube(path)
    assert "Active" in kube.kubectl("get", "--raw", NAMESPACES.path("default"))
    assert kube.get(NAMESPACES, "default")


either_ca = pytest.mark.parametrize("make", [without_key_identifiers, only_an_intermediate])


@either_ca
def test_the_client_and_kopf_connect_and_show_their_own_certificate(world, plane, tmp_path, make):
    ca, server = make(tmp_path)
    front = world.keep(Front(plane, server))
    client = Certificate(tmp_path, "client", None)
    front.context.verify_mode = ssl.CERT_REQUIRED
    front.context.load_verify_locations(client.path)
    assert_both_connect(kubeconfig(plane, front.url, ca.path, client=client))
    with pytest.raises(ApiError):
        Kube(kubeconfig(plane, front.url, ca.path)).get(NAMESPACES, "default")

    plane.free_the_lease()
    path = kubeconfig(plane, front.url, ca.path, plane.token("podthaw-operator"), client)
    world.keep(Program(tmp_path, "operator", f"--kubeconfig={path}")).ready()
    until(lambda: dig(plane.kube.get(CONFIG, "default"), "status.observedGeneration"))
    window = 7 + len(make.__name__)  # differs between the cases
    world.configure(intervals={"windowSeconds": window})
    # Only kopf writes status.kopf.
    until(lambda: f'"windowSeconds":{window}' in str(dig(plane.kube.get(CONFIG, "default"), "status.kopf")), 30)


@either_ca
def test_an_https_proxy_is_trusted_by_the_same_file(world, plane, tmp_path, make):
    ca, server = make(tmp_path)
    proxy = world.keep(Front(plane, server, proxy=True))
    (both := tmp_path / "both.crt").write_text(ca.path.read_text() + plane.ca.read_text())
    assert_both_connect(kubeconfig(plane, f"https://127.0.0.1:{plane.port}", both, **{"proxy-url": proxy.url}))


@pytest.mark.filterwarnings("ignore:Unverified HTTPS request")
def test_another_ca_and_another_name_are_refused(world, plane, tmp_path):
    ca, server = only_an_intermediate(tmp_path)
    for trusted, presented in (
        (Certificate(tmp_path, "other", None, *CA), server),
        (ca, Certificate(tmp_path, "127.0.0.1", ca, "subjectAltName=DNS:elsewhere.invalid")),
    ):
        front = world.keep(Front(plane, presented))
        with pytest.raises(ApiError, match="certificate verify failed"):
            Client("tests", str(kubeconfig(plane, front.url, trusted.path))).get(NAMESPACES, "default")
        assert_both_connect(kubeconfig(plane, front.url, "", **{"insecure-skip-tls-verify": True}))


def test_a_ca_file_that_is_replaced_is_read_again(world, plane, tmp_path):
    ca, server = only_an_intermediate(tmp_path)
    (trusted := tmp_path / "trusted.crt").write_text(plane.ca.read_text())
    client = Client("tests", str(kubeconfig(plane, world.keep(Front(plane, server)).url, trusted)))
    for text in ("", plane.ca.read_text()):  # half written, and then still the old one
        trusted.write_text(text)
        with pytest.raises(ApiError, match="certificate verify failed"):
            client.get(NAMESPACES, "default")
    trusted.write_text(ca.path.read_text() + "\n")
    assert client.get(NAMESPACES, "default")
