"""podthaw reaches the same cluster as kubectl, as the same user. Both are run on the same files."""

import json
import os
import re
import subprocess
import time

import pytest

from podthaw.api.kinds import NAMESPACES
from podthaw.api.record import format_time
from podthaw.kube.client import Client
from podthaw.kube.connection import Impersonation
from scripts import tools
from tests.support.control_plane import free_port
from tests.support.fake_node import put
from tests.support.kube import podthaw
from tests.support.socks import Socks

REVIEW = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


class Files:
    def __init__(self, plane, folder):
        self.plane, self.folder = plane, folder
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(folder)}

    def write(self, name, current=None, context="c", namespace="default", cluster=None, user=None):
        """Every file calls its cluster and its user the same as its context, and holds its CA by a relative path."""
        put(self.folder / name / "ca.crt", self.plane.ca.read_text())
        cluster = {"server": f"https://127.0.0.1:{self.plane.port}", "certificate-authority": "ca.crt"} | (
            cluster or {}
        )
        config = {
            "clusters": [{"name": context, "cluster": cluster}],
            "users": [{"name": context, "user": user or {"token": self.plane.admin_token}}],
            "contexts": [{"name": context, "context": {"cluster": context, "user": context, "namespace": namespace}}],
        }
        put(
            path := self.folder / name / "config",
            json.dumps(config | ({} if current is None else {"current-context": current})),
        )
        return str(path)

    def plugin(self, script, **more):
        put(path := self.folder / "a/plugin", f"#!/bin/sh\necho >> {self.folder}/runs\n{script}\n")
        path.chmod(0o755)
        plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "./plugin", "interactiveMode": "Never"}
        return self.write("a", "c", user={"exec": plugin | more})

    def kubectl(self, paths, *arguments, **environment):
        environment = self.environment | {"KUBECONFIG": ":".join(paths)} | environment
        return subprocess.run(
            [tools.ensure("cluster") / "kubectl", *arguments], env=environment, capture_output=True, text=True
        )

    def podthaw(self, paths, *arguments, status=0, **environment):
        return podthaw(*arguments, status=status, env=self.environment | {"KUBECONFIG": ":".join(paths)} | environment)

    def namespace_of_both(self, paths, *options, **environment):
        theirs = self.kubectl(paths, "get", "configmaps", "-l", "none", *options, **environment).stderr
        ours = self.podthaw(paths, "snapshots", *options, **environment).stderr
        [namespace] = {re.search(r"in (\S+) namespace", theirs)[1], re.search(r"the namespace (\S+)\.", ours)[1]}
        return namespace


@pytest.fixture
def files(plane, tmp_path):
    return Files(plane, tmp_path)


def test_of_several_files_the_first_wins(files):
    nowhere = {"server": f"https://127.0.0.1:{free_port()}"}
    staging, prod = (files.write(name, name, name, name) for name in ("staging", "prod"))
    blank, shadowed = files.write("blank", "", "blank"), files.write("later", "staging", "staging", "wrong", nowhere)
    put(empty := files.folder / "empty", "")
    assert files.namespace_of_both([staging, prod]) == "staging"
    assert files.namespace_of_both(["missing", "", str(empty), blank, prod, staging]) == "prod"
    assert files.namespace_of_both([staging, shadowed]) == "staging"
    assert files.namespace_of_both([blank, staging, prod], "--context=prod") == "prod"
    assert files.namespace_of_both([blank], "--context=blank") == "default"
    assert files.namespace_of_both([staging], f"--kubeconfig={prod}") == "prod"
    assert "no current-context" in files.podthaw([blank], "top", status=2).stderr


def test_in_a_pod_the_kubeconfig_at_home_comes_before_the_service_account(files):
    files.write(".kube", "c", namespace="at-home")
    assert (
        files.namespace_of_both([], KUBERNETES_SERVICE_HOST="127.0.0.1", KUBERNETES_SERVICE_PORT=str(free_port()))
        == "at-home"
    )


def test_a_plugin_runs_once_even_close_to_its_tokens_expiry(files):
    status = {"token": "$TOKEN", "expirationTimestamp": format_time(time.time() + 200)}
    credential = json.dumps(
        {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}
    )
    script = f'echo "$KUBERNETES_EXEC_INFO" >> {files.folder}/asked\ncat <<EOF\n{credential}\nEOF'
    path = files.plugin(script, env=[{"name": "TOKEN", "value": files.plane.admin_token}], provideClusterInfo=True)
    assert files.kubectl([path], "get", "namespaces").returncode == 0
    files.podthaw([path], "why", "-n", "kube-public")
    theirs, ours = map(json.loads, filter(None, (files.folder / "asked").read_text().splitlines()))
    assert ours == theirs


def test_a_plugin_runs_again_once_its_token_has_expired(files, monkeypatch):
    status = {"token": files.plane.admin_token, "expirationTimestamp": format_time(time.time() + 200)}
    client, now = Client("tests", files.plugin(f"echo '{json.dumps({'status': status})}'")), time.time()
    for seconds in (190, 210, 211):
        monkeypatch.setattr(time, "time", lambda seconds=seconds: now + seconds)
        assert client.get(NAMESPACES, "default")
    assert (files.folder / "runs").read_text() == "\n\n"


@pytest.mark.parametrize(
    ("script", "more", "words"),
    [
        ("echo 'the SSO session has expired' >&2; exit 3", {}, "failed with status 3: the SSO session has expired"),
        ("echo hello", {}, "printed no token"),
        (
            "",
            {"command": "no-such-plugin", "installHint": "Install it\nfirst."},
            "No such file or directory. Install it first.",
        ),
    ],
)
def test_a_plugin_that_fails_is_named_in_one_line(files, script, more, words):
    path = files.plugin(script, **more)
    assert files.kubectl([path], "get", "namespaces").returncode == 1
    [line] = files.podthaw([path], "top", status=2).stderr.splitlines()
    assert "credential plugin" in line and words in line


@pytest.mark.parametrize(
    ("in_the_file", "flags", "given"),
    [
        (
            {"as": "ana", "as-uid": "7", "as-groups": ["a", "b,c"], "as-user-extra": {"example.com/x": ["1", "2"]}},
            [],
            (),
        ),
        ({}, ["--as=bo", "--as-group=a", "--as-group=b", "--as-uid=8"], ("bo", ("a", "b"), "8")),
        ({"as": "ana", "as-groups": ["a"]}, ["--as=bo"], ("bo",)),
    ],
)
def test_impersonation(files, in_the_file, flags, given):
    path = files.write("a", "c", user={"token": files.plane.admin_token} | in_the_file)
    theirs = json.loads(files.kubectl([path], "auth", "whoami", "-o", "json", *flags).stdout)["status"]["userInfo"]
    assert (
        Client("tests", path, impersonation=Impersonation(*given)).request("POST", REVIEW, {})["status"]["userInfo"]
        == theirs
    )
    for arguments in (["top", *flags], [*flags, "top"]):
        assert f'User "{theirs["username"]}" cannot list' in files.podthaw([path], *arguments, status=2).stderr


def test_a_socks_proxy_resolves_the_name_and_loopback_takes_no_proxy_from_the_environment(files):
    proxy = Socks(files.plane.port)
    cluster = {"server": f"https://localhost:{free_port()}", "tls-server-name": "127.0.0.1", "proxy-url": proxy.url}
    try:
        assert files.namespace_of_both([files.write("a", "c", cluster=cluster)], NO_PROXY="localhost") == "default"
    finally:
        proxy.stop()
    assert set(proxy.names) == {"localhost"}
    assert files.namespace_of_both([files.write("b", "c")], HTTPS_PROXY=f"http://127.0.0.1:{free_port()}") == "default"
