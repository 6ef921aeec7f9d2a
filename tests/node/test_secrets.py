"""A real mount whose source holds a password."""

import gzip
import json

from podthaw.api.kinds import EVENT
from podthaw.api.record import NAMESPACE
from tests.support.kube import until
from tests.support.real_node import FILES, HUNG_FUSE_SERVER
from tests.support.secrets import SECRET

SOURCE = f"ftp://backup:{SECRET}@ftp.example.com/"  # as curlftpfs names its mounts. Nothing is ever sent there


def hung_fuse_with_a_password(lab):
    script = HUNG_FUSE_SERVER.replace("OPERATION", "read").replace("foreground=", f"fsname={SOURCE!r}, foreground=")
    lab.run("sh", "-c", f"mkdir -p /mnt/fuse; cat > {FILES}/hung.py", stdin=script.encode())
    lab.undo.append("umount -l /mnt/fuse")
    lab.background("fuse", f"-p KillSignal=SIGKILL python3 {FILES}/hung.py")
    until(
        lambda: SOURCE in lab.sh("grep /mnt/fuse /proc/1/mountinfo", check=False), 60, "the kernel shows the password"
    )
    return {"hostPath": {"path": "/mnt/fuse"}}


def test_the_password_of_a_mount_is_written_nowhere_and_its_remedy_works(lab, kube, tmp_path):
    pod = lab.start("ftp", ["cat", "/data/file"], volume=hung_fuse_with_a_password(lab))
    lab.await_blocked(lab.pids(pod)[0], "fuse")
    kube.delete_pod(pod)
    lab.diagnosed(pod, "BlockedIO", words="ftp://***@ftp.example.com/ on /mnt/fuse")
    until(lambda: "ftp://***@" in str(kube.events(kube.record(pod))), 60, "an Event names the mount")
    kube.cli("capture", tmp_path / "node.tar.gz", "--node", lab.name)
    written = {
        "recording": gzip.decompress((tmp_path / "node.tar.gz").read_bytes()).decode(errors="replace"),
        "why": kube.cli("why", "-n", lab.namespace).stdout,
        "replay": kube.cli("why", "ftp", "-n", lab.namespace, "--from", tmp_path / "node.tar.gz").stdout,
    }
    assert [name for name, text in written.items() if "ftp://***@" not in text] == []

    lab.release(pod, "AbortFuse")
    written |= {
        "objects": kube.kubectl("get", "stuckpods,podreleases,podusages,nodeusages,podsnapshots", "-A", "-o", "json"),
        "events": json.dumps([*kube.items(EVENT, lab.namespace), *kube.items(EVENT, "kube-system")]),
        "logs": kube.kubectl("logs", "-n", NAMESPACE, "-l", "app.kubernetes.io/name=podthaw", "--tail=-1"),
        "metrics": lab.metrics(),
    }
    assert [name for name, text in written.items() if SECRET in text] == []
    assert lab.sh(f"grep -rl {SECRET} /var/lib/podthaw || true") == ""
