"""The tools as a model sees them: each class is one tool's arguments, and its docstring is the tool's description."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

# These two become part of a URL's path or of a field selector.
_Namespace = Annotated[
    str,
    Meta(pattern="^[-a-z0-9]*$", max_length=63, description="Default: the one that the server was started with."),
]
_Node = Annotated[str, Meta(pattern="^[-a-z0-9.]*$", max_length=253, description="Only pods on this node.")]
_AllNamespaces = Annotated[bool, Meta(description="Every namespace.")]
_Selector = Annotated[str, Meta(max_length=500, description="Only pods with these labels, such as app=web.")]
_TIME = "A length ago, such as 30m, 12h or 7d, or a time, such as 2026-01-31T03:10:00Z."


def _text(description: str) -> Meta:
    return Meta(max_length=400, description=description)


class Arguments(Struct, kw_only=True, forbid_unknown_fields=True):
    namespace: _Namespace = ""
    all_namespaces: _AllNamespaces = False


class Findings(Arguments, kw_only=True):
    """Start here. Says what is broken in a Kubernetes cluster, why, and what a person could do about it: pods that
    crash, hang, do not start or are stuck terminating, stalled rollouts, Services, claims and sick nodes. Gives root
    causes, the gravest first. Needs nothing installed in the cluster."""

    subject: Annotated[
        str,
        _text(
            "A pod's name, also if it is gone; KIND/NAME, such as deploy/web, svc/web, pvc/data, ns/shop or node/n1; "
            "or a kind, such as nodes. Default: all that is in scope. One subject gets the most detail."
        ),
    ] = ""
    selector: _Selector = ""
    node: _Node = ""
    since: Annotated[str, _text(f"Also trouble that is over, and a timeline. {_TIME}")] = ""


class Usage(Arguments, kw_only=True):
    """Says which pods or nodes use how much CPU and memory at one moment, against their requests and limits, with
    conditions such as Throttled or NearMemoryLimit. For one pod it adds its containers, processes, I/O and pressure.
    For a span of time, use history."""

    subject: Annotated[
        str,
        _text("A pod's name; a workload, such as deploy/web; or nodes or node/NAME, for whole nodes. Default: pods."),
    ] = ""
    selector: _Selector = ""
    node: _Node = ""
    sort_by: Annotated[
        Literal["trouble", "cpu", "memory"], Meta(description="trouble puts the gravest conditions first, then CPU.")
    ] = "trouble"
    group_by: Annotated[Literal["pod", "workload", "namespace", "node"], Meta(description="Adds the pods up.")] = "pod"
    at: Annotated[str, _text(f"A moment in the past. Default: now. {_TIME}")] = ""


class History(Arguments, kw_only=True):
    """Says how the CPU and memory of one pod, workload or node went over a span of time, also if it is gone: averages,
    peaks with their time and process, and when it was killed, restarted or throttled. A shorter span gives finer
    steps."""

    subject: Annotated[str, Meta(min_length=1), _text("A pod's name, a workload such as deploy/web, or node/NAME.")]
    since: Annotated[str, _text(f"Default: an hour before until. {_TIME}")] = ""
    until: Annotated[str, _text(f"Default: now. {_TIME}")] = ""


class Endings(Arguments, kw_only=True):
    """Says who or what ended containers, and how often, also in pods that are gone: the OOM killer, a probe, an
    eviction, a signal and its sender, a fault, or the program itself. Use it for restarts and exit codes."""

    subject: Annotated[str, _text("A pod's name, or a workload such as deploy/web. Default: all in scope.")] = ""
    since: Annotated[str, _text(f"Only causes that last struck after this. Default: all on record. {_TIME}")] = ""


class Recommendations(Arguments, kw_only=True):
    """Suggests CPU and memory requests and limits for each container, from what it has used. It applies nothing."""

    subject: Annotated[str, _text("A workload such as deploy/web, or a pod's name. Default: all in scope.")] = ""
    selector: _Selector = ""
    since: Annotated[str, _text(f"How much of the history to use. {_TIME}")] = "14d"


Question = Findings | Usage | History | Endings | Recommendations
TOOLS: dict[str, type[Question]] = {
    "findings": Findings,
    "usage": Usage,
    "history": History,
    "endings": Endings,
    "recommendations": Recommendations,
}
