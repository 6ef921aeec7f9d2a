"""A DRA node plugin whose devices need no preparing. It runs in a pod. /test/dra-fails makes unpreparing fail."""

import asyncio
import os
import signal
from dataclasses import dataclass, field
from typing import Annotated

from pure_protobuf.annotations import Field
from pure_protobuf.message import BaseMessage

from podthaw.node.cri import Empty
from tests.support import grpc_server

DRIVER = "gpu.podthaw.test"
SOCKET = f"/var/lib/kubelet/plugins_registry/{DRIVER}.sock"
SERVICE = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"
REASON = "the partition is still in use"


@dataclass
class PluginInfo(BaseMessage):
    type: Annotated[str, Field(1)] = "DRAPlugin"
    name: Annotated[str, Field(2)] = DRIVER
    supported_versions: Annotated[list[str], Field(4, packed=False)] = field(default_factory=lambda: ["v1.DRAPlugin"])


@dataclass
class Claim(BaseMessage):
    uid: Annotated[str, Field(2)] = ""


@dataclass
class Claims(BaseMessage):
    claims: Annotated[list[Claim], Field(1)] = field(default_factory=list)


@dataclass
class Outcome(BaseMessage):
    unprepare_error: Annotated[str | None, Field(1)] = None


@dataclass
class Entry(BaseMessage):
    """Of a protobuf map."""

    uid: Annotated[str, Field(1)] = ""
    outcome: Annotated[Outcome, Field(2)] = field(default_factory=Outcome)


@dataclass
class Outcomes(BaseMessage):
    claims: Annotated[list[Entry], Field(1)] = field(default_factory=list)


def prepare(request):
    return Outcomes([Entry(claim.uid) for claim in request.claims])


def unprepare(request):
    error = REASON if os.path.exists("/test/dra-fails") else None
    return Outcomes([Entry(claim.uid, Outcome(error)) for claim in request.claims])


async def main():
    routes = {
        "/pluginregistration.Registration/GetInfo": (Empty, lambda _: PluginInfo()),
        "/pluginregistration.Registration/NotifyRegistrationStatus": (Empty, lambda _: Empty()),
        f"{SERVICE}/NodePrepareResources": (Claims, prepare),
        f"{SERVICE}/NodeUnprepareResources": (Claims, unprepare),
    }
    ended = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, ended.set)
    await grpc_server.start(SOCKET, routes)
    await ended.wait()
    os.unlink(SOCKET)


if __name__ == "__main__":
    asyncio.run(main())
