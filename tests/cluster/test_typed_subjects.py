"""Subjects as people type them, and suggestions for wrong ones, against a real API server."""

from podthaw.api.kinds import DEPLOYMENT, POD, SERVICE, STUCK_POD
from podthaw.api.stuck import Phase, StuckSpec, StuckStatus
from tests.support.in_process import in_process
from tests.support.kube import until

SPEC = {"containers": [{"name": "app", "image": "none"}]}


def test_subjects_and_suggestions(world, kube):
    namespace, other = world.namespace, kube.new_namespace()
    typo = namespace.replace("test", "tset")
    labels = {"app": "web"}
    template = {"metadata": {"labels": labels}, "spec": SPEC}
    metadata = {"name": "web", "namespace": namespace}
    spec = {"replicas": 0, "selector": {"matchLabels": labels}, "template": template}
    kube.create(DEPLOYMENT, DEPLOYMENT.document(metadata, spec=spec))
    kube.create(SERVICE, SERVICE.document(metadata, spec={"selector": labels, "ports": [{"port": 80}]}))
    world.create_pod("typed-db-0", None)

    def answer(typed, status=0):
        result = in_process("--kubeconfig", kube.kubeconfig, *typed.split(), status=status)
        return result.out + result.err

    for form in (f"{namespace}/typed-db-0", "typed-db-0 -A", f"Pod typed-db-0 -n {namespace}"):
        assert f"typed-db-0 -n {namespace}" in answer(f"why {form}")
    for form in (f"web -n {namespace}", f"{namespace}/deploy/web", "deployment.apps/web -A", f"deploy -n {namespace}"):
        assert "deployment" in answer(f"why {form}").lower()
    assert "typed-db-0" in answer(f"describe {namespace}/typed-db-0")

    for typed, words in {
        f"why -n {typo}": f"there is no namespace {typo} in the cluster. Did you mean {namespace}",
        f"why typed-db0 -n {namespace}": "Did you mean pod/typed-db-0?",
        f"why typed-db-0 -n {other}": f"Did you mean pod/typed-db-0 -n {namespace}?",
        f"why sts/web -n {namespace}": "Did you mean deployment/web",
        f"top typed -n {namespace}": "Did you mean pod/typed-db-0?",
        f"describe typed-db-0 -n {typo}": f"Did you mean pod/typed-db-0 -n {namespace}?",
        f"inspect typed-db-0 -n {typo}": f"There is no namespace {typo}",
        f"inspect deploy/web -n {namespace}": "inspect takes a pod, and not deployment/web",
        f"release deploy/web -n {namespace} --yes": "release takes a pod or a node, and not deployment/web",
        f"release pod typed-db-0 -n {typo} --yes": f"Did you mean {namespace}",
        f"release {namespace}/typed-db-0 --yes": f"no pod typed-db-0 is stuck in the namespace {namespace}",
        f"why ingress/web -n {namespace}": "does not know the kind ingress",
    }.items():
        assert words in answer(typed, status=2), typed
    assert f"Did you mean {namespace}" in answer(f"top pods -n {typo}")
    assert "Did you mean pod/typed-db-0?" in answer(f"snapshots typed-db0 -n {namespace}")

    # A team gets suggestions from its own namespace, and learns nothing of another.
    kube.kubectl("create", "role", "read", "-n", other, "--verb=get,list", "--resource=pods")
    kube.kubectl("create", "rolebinding", "read", "-n", other, "--role=read", "--user=team")
    until(lambda: kube.kubectl("get", "pods", "-n", other, "--as=team", check=False).returncode == 0)
    until(lambda: kube.admits(SPEC, other))
    kube.create(POD, POD.document({"name": "typed-db-1", "namespace": other}, spec=SPEC))
    refusal = answer(f"why typed-db-0 -n {other} --as=team", status=2)
    assert "Did you mean pod/typed-db-1?" in refusal and namespace not in refusal
    assert "access denied" in answer(f"why -n {typo} --as=team", status=2)


def test_a_namespace_that_is_gone_still_has_its_orphans_and_release_does_not_guess(kube):
    metadata = {"name": "orphan-of-jobs"}
    kube.create(STUCK_POD, STUCK_POD.document(metadata, spec=StuckSpec("worker-0", "1234", "jobs", "node1")))
    try:
        kube.apply(STUCK_POD, STUCK_POD.document(metadata, status=StuckStatus(Phase.ORPHANED)), "status")
        for form in (["-n", "jobs"], ["jobs/worker-0"]):
            assert kube.cli_items("why", *form)[0]["spec"]["podName"] == "worker-0"
        assert "There is no namespace jobs" in kube.cli("why", "-n", "jobs").stderr
        for typed, words in {
            "worker -n jobs": "Did you mean pod/worker-0?",
            "worker-0": "Did you mean pod/worker-0 -n jobs?",
            "jobs/worker-0": "name that pod as pod/worker-0 -n jobs",
            "jobs/pod/worker-0": "is not diagnosed yet",
        }.items():
            assert words in kube.cli("release", *typed.split(), "--yes", status=2).stderr
    finally:
        kube.request("DELETE", STUCK_POD.path(metadata["name"]))
