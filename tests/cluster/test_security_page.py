"""What docs/security.md says of roles and tokens, tried on a real API server."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from podthaw.api.kinds import POD, RELEASE, SNAPSHOT
from podthaw.api.record import GROUP, NAMESPACE
from podthaw.errors import UnusableInput
from podthaw.kube.client import Client
from podthaw_cli.commands.live import live_view
from podthaw_cli.main import podthaw
from podthaw_cli.scope import Scope
from tests.support.access import can, refused
from tests.support.kube import TOP, dig, until

READ = {"get", "list", "watch"}
READ_BY_BOTH = {"pods", "nodes", "namespaces", "events"}
STORAGE = {"persistentvolumeclaims", "persistentvolumes", "volumeattachments", "csinodes"}


def roles_table():
    """For each command: its roles, and where they are bound."""
    section = (TOP / "docs/security.md").read_text().split("## The role that each command needs")[1].split("\n## ")[0]
    return {
        command: (re.findall(r"`(.+?)`", roles), place)
        for commands, roles, place in re.findall(r"^\| (`.+) \| (.+) \| the (\w+) \|$", section, re.MULTILINE)
        for command in re.findall(r"`(\w+)", commands)
    }


def bind(kube, roles, namespace, user):
    """In the cluster if there is no namespace."""
    for role in roles:
        where = ("rolebinding", "-n", namespace) if namespace else ("clusterrolebinding",)
        kube.kubectl("create", *where, f"{user}-{role}", f"--clusterrole={role}", f"--user={user}")
    return user


def test_the_table_has_every_command():
    without_a_role_of_their_own = {"completion", "k9s", "mcp"}
    assert roles_table().keys() >= podthaw.commands.keys() - without_a_role_of_their_own


@pytest.mark.slow
def test_each_command_works_with_the_roles_of_its_row_and_names_a_role_without(world, kube):
    world.configure(mode="DryRun")
    world.start_operator()
    node, namespace = world.node(), world.namespace
    running, stuck = node.run("running"), node.run("stuck")
    until(lambda: kube.usage(running.pod) and kube.usage(stuck.pod))  # so that the deletion leaves a snapshot
    stuck.freeze()
    kube.delete_pod(stuck.pod)
    kube.record_with(stuck.pod, "status.diagnosis.remedies.0.action", "KillAndThaw")
    until(lambda: list(kube.items(SNAPSHOT, namespace)))
    until(lambda: kube.cli("history", "-n", namespace, "running", status=(0, 2)).returncode == 0, 90)
    here = ("-n", namespace)
    # The arguments, and something that only a real answer holds.
    commands = {
        "top": (here, "running"),
        "describe": ((*here, "running"), "sleep"),
        "why": ((*here, "stuck"), "Frozen"),
        "snapshots": (here, "Deleted"),
        "history": ((*here, "running"), "CPU"),
        "recommend": (here, "running"),
        "check": ((*here, "--since=1m"), "stuck"),
        "inspect": ((*here, "running", "--seconds=1"), "sleep"),
        "status": ((), node.name),
        "release": ((*here, "stuck", "--dry-run"), "Would kill"),
    }
    table = roles_table()
    assert {name for name, (roles, _) in table.items() if roles != ["cluster-admin"]} == {*commands, "live", "capture"}

    def user_for(name, roles):
        return bind(
            kube, roles, namespace if table[name][1] == "namespace" else None, "-".join([namespace, name, *roles])
        )

    def attempt(name):
        (arguments, sign), (roles, _) = commands[name], table[name]
        result = kube.cli(name, *arguments, "--as", user_for(name, roles), status=(0, 1))
        assert sign in result.stdout and "ask for the role" not in result.stdout + result.stderr, (name, result)
        for missing in roles:
            user = user_for(name, [role for role in roles if role != missing])
            line = kube.cli(name, *arguments, "--as", user, status=2).stderr
            assert line.count("\n") == 1 and f"ask for the role {missing}" in line, (name, line)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(attempt, commands))
    assert len(list(kube.items(RELEASE))) == 1

    def live(user):
        return live_view(Scope(kubeconfig=kube.kubeconfig, namespace=namespace, as_user=user))

    assert live(user_for("live", table["live"][0]))
    with pytest.raises(UnusableInput, match="ask for the role view"):
        live("nobody")

    editor = bind(kube, ["edit"], namespace, "editor")
    line = kube.cli("inspect", *here, "running", "--as", editor, status=2).stderr
    assert "ask for the role podthaw-inspect" in line
    line = kube.cli("capture", world.folder / "recording", "--node", node.name, "--as", editor, status=2).stderr
    assert "ask for the role podthaw-capture" in line

    viewer, historian = (bind(kube, [role], None, f"{namespace}-{role}") for role in ("view", "podthaw-history"))
    for user, sign, *command in (
        (viewer, "running", "top", "-A"),
        (viewer, "Frozen", "why", "-A"),
        (viewer, node.name, "describe", f"node/{node.name}"),
        (historian, "CPU", "history", f"node/{node.name}"),
    ):
        assert sign in kube.cli(*command, "--as", user).stdout


def test_no_built_in_role_writes_the_config_inspects_or_releases(kube):
    user = bind(kube, ["admin"], None, "admin-everywhere")  # which includes edit and view
    until(lambda: can(kube, user, "create", f"historyrequests.{GROUP}", "default"))
    assert can(kube, user, "create", "pods/exec", NAMESPACE)  # the page's warning
    for resource in ("podthawconfigs", "podinspections", "podreleases", "podusages"):
        for verb in ("create", "update", "patch", "delete"):
            assert not can(kube, user, verb, f"{resource}.{GROUP}"), (verb, resource)


def rights(client, namespace):
    """What the token may read, and what else it may do, leaving out podthaw's own kinds and reviews of access."""
    review = {"spec": {"namespace": namespace}}
    status = client.request("POST", "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews", review)["status"]
    assert not status["incomplete"]
    pairs = {
        (verb, resource)
        for rule in status["resourceRules"]
        if rule["apiGroups"] != [GROUP]
        for verb in rule["verbs"]
        for resource in rule["resources"]
        if not resource.endswith("reviews")
    }
    reads = {resource for verb, resource in pairs if verb in READ}
    return reads - {"clustertrustbundles"}, {resource for verb, resource in pairs if verb not in READ}


def test_a_stolen_token_has_the_rights_that_the_page_lists(world):
    plane = world.plane
    world.create_pod("pod", "theirs")
    sidecar = Client("s", str(plane.kubeconfig(plane.pod_token("podthaw-sidecar", "mine")[0])))
    operator = Client("o", str(plane.kubeconfig(plane.token("podthaw-operator"))))
    for client in (sidecar, operator):
        assert dig(client.get(POD, "pod", world.namespace), "spec.containers.0.env.0.value") == "hunter2"
        assert "forbidden" in refused(lambda: client.request("POST", RELEASE.path(), RELEASE.document({"name": "a"})))  # noqa: B023

    reads, writes = rights(sidecar, NAMESPACE)
    assert reads == READ_BY_BOTH | {"leases", "configmaps"}
    assert writes - {"securitycontextconstraints"} == {"events"}
    assert "configmaps" not in rights(sidecar, world.namespace)[0]

    everywhere = READ_BY_BOTH | STORAGE | {"statefulsets", "resourceclaims", "customresourcedefinitions"}
    assert rights(operator, world.namespace) == (everywhere, {"events", "pods"})
    own = {"configmaps", "daemonsets", "leases"}
    assert rights(operator, NAMESPACE) == (everywhere | own | {"deployments"}, {"events", "pods"} | own)
