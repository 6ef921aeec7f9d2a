"""Calls of the Container Runtime Interface. The field numbers are those of cri-api's v1/api.proto.

Only the fields that are declared here are decoded. So no label is kept, and no annotation but the source of a pod.
Every call raises an OSError if it fails, and a TimeoutError if the runtime does not answer.
"""

from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, TypeVar

from pure_protobuf.annotations import Field
from pure_protobuf.exceptions import ProtobufValueError
from pure_protobuf.message import BaseMessage

from podthaw.node.grpc import Channel
from podthaw.node.grpc import NotServed as NotServed

_Response = TypeVar("_Response", bound=BaseMessage)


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


class RuntimeListing(NamedTuple):
    name: str
    conditions: list[RuntimeCondition]
    sandboxes: list[Sandbox]
    containers: list[ListedContainer]


def _request(
    channel: Channel, route: str, answer: type[_Response], request: BaseMessage, metadata: dict[str, str] | None = None
) -> _Response:
    message = channel.call(route, bytes(request), metadata or {})
    try:
        return answer.loads(message)
    except (ProtobufValueError, ValueError, EOFError) as error:
        raise OSError(f"its answer broke off ({error})") from error


def _call(channel: Channel, method: str, answer: type[_Response], request: BaseMessage | None = None) -> _Response:
    return _request(channel, f"/runtime.v1.RuntimeService/{method}", answer, request or Empty())


def list_everything(path: str, seconds: float) -> RuntimeListing:
    with Channel(path, seconds) as channel:
        return RuntimeListing(
            _call(channel, "Version", Version).runtime_name,
            _call(channel, "Status", StatusResponse).status.conditions,
            _call(channel, "ListPodSandbox", Sandboxes).items,
            _call(channel, "ListContainers", Containers).items,
        )


def call(
    path: str, seconds: float, method: str, answer: type[_Response], request: BaseMessage | None = None
) -> _Response:
    with Channel(path, seconds) as channel:
        return _call(channel, method, answer, request)


def call_tasks(path: str, seconds: float, method: str, answer: type[_Response], request: BaseMessage) -> _Response:
    """Calls containerd's own service for tasks, which shares the socket. CRI knows no paused container."""
    route = f"/containerd.services.tasks.v1.Tasks/{method}"
    with Channel(path, seconds) as channel:
        return _request(channel, route, answer, request, {"containerd-namespace": "k8s.io"})


def image_filesystems(path: str, seconds: float) -> list[FilesystemUsage]:
    with Channel(path, seconds) as channel:
        return _request(channel, "/runtime.v1.ImageService/ImageFsInfo", ImageFsInfo, Empty()).image_filesystems


def sandboxes_of(path: str, seconds: float, uid: str) -> dict[str, str | None]:
    """The pod's sandboxes by their full ID, each with the pod's source: api, or for a static pod, file or http."""
    return {
        sandbox.id: next((a.value for a in sandbox.annotations if a.key == "kubernetes.io/config.source"), None)
        for sandbox in call(path, seconds, "ListPodSandbox", AnnotatedSandboxes).items
        if sandbox.metadata.uid == uid
    }
