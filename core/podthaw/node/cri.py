"""Calls of the Container Runtime Interface. The field numbers are those of cri-api's v1/api.proto.

Only the fields that are declared here are decoded. So no label is kept, and no annotation but the source of a pod.
Every call raises an OSError if it fails, and a TimeoutError if the runtime does not answer.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, TypeVar

from grpclib.client import Channel
from grpclib.const import Cardinality, Status
from grpclib.encoding.base import CodecBase
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from pure_protobuf.annotations import Field
from pure_protobuf.exceptions import ProtobufValueError
from pure_protobuf.message import BaseMessage

_Response = TypeVar("_Response", bound=BaseMessage)
_Result = TypeVar("_Result")
_WAIT_SECONDS = 0.1


@dataclass
class Empty(BaseMessage):
    """Each request here is valid with no field set."""


@dataclass
class Version(BaseMessage):
    runtime_name: Annotated[str, Field(2)] = ""


@dataclass
class RuntimeCondition(BaseMessage):
    type: Annotated[str, Field(1)] = ""
    status: Annotated[bool, Field(2)] = False
    reason: Annotated[str, Field(3)] = ""
    message: Annotated[str, Field(4)] = ""


@dataclass
class RuntimeStatus(BaseMessage):
    conditions: Annotated[list[RuntimeCondition], Field(1)] = field(default_factory=list)


@dataclass
class StatusResponse(BaseMessage):
    status: Annotated[RuntimeStatus, Field(1)] = field(default_factory=RuntimeStatus)


@dataclass
class SandboxMetadata(BaseMessage):
    uid: Annotated[str, Field(2)] = ""


@dataclass
class Sandbox(BaseMessage):
    id: Annotated[str, Field(1)] = ""
    metadata: Annotated[SandboxMetadata, Field(2)] = field(default_factory=SandboxMetadata)
    state: Annotated[int, Field(3)] = 0


@dataclass
class Sandboxes(BaseMessage):
    items: Annotated[list[Sandbox], Field(1)] = field(default_factory=list)


@dataclass
class ContainerMetadata(BaseMessage):
    name: Annotated[str, Field(1)] = ""


@dataclass
class ListedContainer(BaseMessage):
    id: Annotated[str, Field(1)] = ""
    sandbox_id: Annotated[str, Field(2)] = ""
    metadata: Annotated[ContainerMetadata, Field(3)] = field(default_factory=ContainerMetadata)
    state: Annotated[int, Field(6)] = 0


@dataclass
class Containers(BaseMessage):
    items: Annotated[list[ListedContainer], Field(1)] = field(default_factory=list)


@dataclass
class Annotation(BaseMessage):
    key: Annotated[str, Field(1)] = ""
    value: Annotated[str, Field(2)] = ""


@dataclass
class AnnotatedSandbox(BaseMessage):
    id: Annotated[str, Field(1)] = ""
    metadata: Annotated[SandboxMetadata, Field(2)] = field(default_factory=SandboxMetadata)
    annotations: Annotated[list[Annotation], Field(6)] = field(default_factory=list)


@dataclass
class AnnotatedSandboxes(BaseMessage):
    items: Annotated[list[AnnotatedSandbox], Field(1)] = field(default_factory=list)


@dataclass
class UInt64Value(BaseMessage):
    value: Annotated[int, Field(1)] = 0


@dataclass
class FilesystemUsage(BaseMessage):
    used_bytes: Annotated[UInt64Value, Field(3)] = field(default_factory=UInt64Value)


@dataclass
class ImageFsInfo(BaseMessage):
    image_filesystems: Annotated[list[FilesystemUsage], Field(1)] = field(default_factory=list)


class Codec(CodecBase):
    __content_subtype__ = "proto"

    def encode(self, message: Any, message_type: Any) -> bytes:
        return bytes(message)

    def decode(self, data: bytes, message_type: Any) -> Any:
        return message_type.loads(data)


class RuntimeListing(NamedTuple):
    name: str
    conditions: list[RuntimeCondition]
    sandboxes: list[Sandbox]
    containers: list[ListedContainer]


class NotServed(OSError):
    """The socket's server has no CRI, as with the containerd that Docker runs."""


async def _call(
    channel: Channel, method: str, answer: type[_Response], request: BaseMessage | None = None
) -> _Response:
    return await _request(channel, f"/runtime.v1.RuntimeService/{method}", answer, request or Empty())


async def _request(
    channel: Channel, route: str, answer: type[_Response], request: BaseMessage, metadata: dict[str, str] | None = None
) -> _Response:
    async with channel.request(route, Cardinality.UNARY_UNARY, type(request), answer, metadata=metadata) as stream:
        await stream.send_message(request, end=True)
        message = await stream.recv_message()
    return message or answer()


async def _list(channel: Channel) -> RuntimeListing:
    return RuntimeListing(
        (await _call(channel, "Version", Version)).runtime_name,
        (await _call(channel, "Status", StatusResponse)).status.conditions,
        (await _call(channel, "ListPodSandbox", Sandboxes)).items,
        (await _call(channel, "ListContainers", Containers)).items,
    )


def list_everything(path: str, seconds: float) -> RuntimeListing:
    return _with_channel(path, seconds, _list)


def call(
    path: str, seconds: float, method: str, answer: type[_Response], request: BaseMessage | None = None
) -> _Response:
    return _with_channel(path, seconds, lambda channel: _call(channel, method, answer, request))


def call_tasks(path: str, seconds: float, method: str, answer: type[_Response], request: BaseMessage) -> _Response:
    """Calls containerd's own service for tasks, which shares the socket. CRI knows no paused container."""
    route = f"/containerd.services.tasks.v1.Tasks/{method}"
    metadata = {"containerd-namespace": "k8s.io"}
    return _with_channel(path, seconds, lambda channel: _request(channel, route, answer, request, metadata))


def image_filesystems(path: str, seconds: float) -> list[FilesystemUsage]:
    route = "/runtime.v1.ImageService/ImageFsInfo"
    return _with_channel(
        path, seconds, lambda channel: _request(channel, route, ImageFsInfo, Empty())
    ).image_filesystems


def sandboxes_of(path: str, seconds: float, uid: str) -> dict[str, str | None]:
    """The pod's sandboxes by their full ID, each with the pod's source: api, or for a static pod, file or http."""
    return {
        sandbox.id: next((a.value for a in sandbox.annotations if a.key == "kubernetes.io/config.source"), None)
        for sandbox in call(path, seconds, "ListPodSandbox", AnnotatedSandboxes).items
        if sandbox.metadata.uid == uid
    }


def _with_channel(path: str, seconds: float, calls: Callable[[Channel], Awaitable[_Result]]) -> _Result:
    """Connects to the socket, and makes the calls under one timeout."""

    async def with_timeout() -> _Result:
        channel = Channel(path=path, codec=Codec())
        pending = asyncio.ensure_future(calls(channel))
        # A call that is given up on ends with an error that nobody awaits, which asyncio would log as a traceback.
        pending.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            # The timeout counts short waits, so that time in which this process got no CPU is not blamed on the runtime.
            for _ in range(math.ceil(seconds / _WAIT_SECONDS)):
                done, _ = await asyncio.wait([pending], timeout=_WAIT_SECONDS)
                if done:
                    return pending.result()
            raise TimeoutError
        finally:
            pending.cancel()
            channel.close()

    try:
        return asyncio.run(with_timeout())
    except GRPCError as error:
        message = error.message or error.status.name
        if error.status is Status.UNIMPLEMENTED:
            raise NotServed(message) from error
        raise OSError(message) from error
    except (ProtocolError, StreamTerminatedError, ProtobufValueError, ValueError, EOFError) as error:
        raise OSError(f"its answer broke off ({error})") from error
