"""A pod that cannot start, from its node's processes through the sidecar and the API server to the commands."""

import json
import subprocess

from tests.support.kube import dig, until


def test_a_mount_program_that_does_not_finish_is_told_everywhere(world, kube, tmp_path):
    world.start_operator()
    node, here = world.node("v2"), ("-n", world.namespace)
    pod = world.create_pod("db", node.name)
    creating = {"name": "app", "state": {"waiting": {"reason": "ContainerCreating"}}}
    world.set_status(pod, conditions=[{"type": "Ready", "status": "False"}], containerStatuses=[creating])
    uid = pod["metadata"]["uid"]
    node.tree.pod(uid)
    # A shell of that name, which only waits for its input.
    (tmp_path / "mount.nfs").symlink_to("/bin/sh")
    target = f"/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~nfs/data"
    command = [tmp_path / "mount.nfs", "-c", "read line", "files.invalid:/export", target, "-o", "password=hunter2"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as mount:
        usage = until(
            lambda: dig(found := kube.usage(pod), "conditions.0.type") == "Hung" and found, 40, lambda: kube.usage(pod)
        )
        words = f"mount.nfs (PID {mount.pid}) has been mounting the volume data from files.invalid"
        assert words in usage["conditions"][0]["message"] and "hunter2" not in json.dumps(usage)
        [finding] = json.loads(kube.cli("why", *here, "-o", "json").stdout)["findings"]
        assert finding["cause"] == "Hung" and words in finding["summary"]
        assert finding["nextStep"].startswith("Check that the server files.invalid is up")
        assert "  Hung (" in kube.cli("describe", *here, "db").stdout
        assert "Hung" in kube.cli("top", *here).stdout
        assert "Hung" in kube.cli("check", *here, "--fail-on=Hung", status=1).stdout
    until(lambda: dig(kube.usage(pod), "conditions.0.type") != "Hung", 30)
