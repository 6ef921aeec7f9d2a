"""A CSI node plugin whose volumes are tmpfs. It runs in a pod. /test/csi-fails makes unmounts fail, and /test/csi-hangs mounts hang."""

import asyncio
import os
import signal
import subprocess
from dataclasses import dataclass, field
from typing import Annotated

from grpclib.const import Status
from grpclib.exceptions import GRPCError
from pure_protobuf.annotations import Field
from pure_protobuf.message import BaseMessage

from podthaw.node.cri import Empty
from tests.support import grpc_server

DRIVER = "disk.podthaw.test"
SOCKET = f"/var/lib/kubelet/plugins_registry/{DRIVER}.sock"
REASON = "the array rejected the session: quota of logouts exceeded"


@dataclass
class PluginInfo(BaseMessage):
    type: Annotated[str, Field(1)] = "CSIPlugin"
    name: Annotated[str, Field(2)] = DRIVER
    supported_versions: Annotated[list[str], Field(4, packed=False)] = field(default_factory=lambda: ["1.0.0"])


@dataclass
class NodeInfo(BaseMessage):
    node_id: Annotated[str, Field(1)] = "node"


@dataclass
class Publish(BaseMessage):
    target: Annotated[str, Field(4)] = ""


@dataclass
class Unpublish(BaseMessage):
    target: Annotated[str, Field(2)] = ""


attempted = set()


async def publish(request):
    if os.path.exists("/test/csi-hangs") and request.target not in attempted:
        attempted.add(request.target)  # the first attempt times out at once, which saves the test two minutes
        raise GRPCError(Status.DEADLINE_EXCEEDED, "the array does not answer")
    while os.path.exists("/test/csi-hangs"):
        await asyncio.sleep(1)
    os.makedirs(request.target, exist_ok=True)
    if not os.path.ismount(request.target):
        subprocess.run(["mount", "-t", "tmpfs", "disk", request.target], check=True)
    return Empty()


def unpublish(request):
    if os.path.exists("/test/csi-fails"):
        raise GRPCError(Status.INTERNAL, REASON)
    if os.path.ismount(request.target):
        subprocess.run(["umount", request.target], check=True)
    if os.path.isdir(request.target):
        os.rmdir(request.target)
    return Empty()


async def main():
    routes = {
        "/pluginregistration.Registration/GetInfo": (Empty, lambda _: PluginInfo()),
        "/pluginregistration.Registration/NotifyRegistrationStatus": (Empty, lambda _: Empty()),
        "/csi.v1.Node/NodeGetInfo": (Empty, lambda _: NodeInfo()),
        "/csi.v1.Node/NodeGetCapabilities": (Empty, lambda _: Empty()),
        "/csi.v1.Node/NodePublishVolume": (Publish, publish),
        "/csi.v1.Node/NodeUnpublishVolume": (Unpublish, unpublish),
    }
    ended = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, ended.set)
    await grpc_server.start(SOCKET, routes)
    await ended.wait()
    os.unlink(SOCKET)


if __name__ == "__main__":
    asyncio.run(main())
