"""`inspect` names a wait from the kernel stack, where the system call alone misleads."""

import json

from tests.support.inspecting import PROGRAMS
from tests.support.kube import until
from tests.support.real_node import FILES


def test_sendfile_from_a_hung_fuse_mount_blames_the_server_and_not_the_pipe(lab):
    lab.run("sh", "-ec", f"cat > {FILES}/waits.py", stdin=(PROGRAMS / "waits.py").read_bytes())
    pod = lab.start(
        "sender", ["python3", "/test/waits.py", "sendfile_from", "/data/file"], volume=lab.hung_fuse("read")
    )
    until(lambda: any("splice" in lab.sh(f"cat /proc/{pid}/stack", check=False) for pid in lab.pids(pod)), 90)
    status = json.loads(lab.kube.cli("inspect", "-n", lab.namespace, "sender", "-o", "json").stdout)["status"]
    print(status["verdict"])
    assert "a FUSE server" in status["verdict"] and "pipe" not in status["verdict"]
    wait = status["profile"]["threadWaits"][0]
    assert (wait["kind"], wait["standstill"]) == ("Disk", "Blocked") and wait["waitsFor"].endswith(" on /data/file")
