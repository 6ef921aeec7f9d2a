"""Answers each tool with its command's own logic, and picks from the command's JSON what is worth a model's tokens."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from podthaw.api.kinds import NODE
from podthaw.api.record import Condition, Json, format_time, parse_time, to_json
from podthaw.api.stuck import StuckPod
from podthaw.api.usage import FLAG_ORDER, OOM_KILLED, NodeStatus, NodeUsage, PodSnapshot, PodUsage, UsageStatus
from podthaw.errors import NotFound, UnusableInput
from podthaw.explain.endings.brief import gravity
from podthaw.history.model import ENDED_MARK, RESTART_MARK, WHOLE, PodPast
from podthaw.history.runs import each_ending_once
from podthaw.history.steps import Downsampler, merge_steps
from podthaw.text import count, listing
from podthaw.usage.oom import describe_oom
from podthaw_cli.backends.answers import as_it_was_asked
from podthaw_cli.backends.base import NOT_FLAGGED, Backend, PastUsage
from podthaw_cli.commands import history, recommend, snapshots, top
from podthaw_cli.commands.lookup import answer_about
from podthaw_cli.commands.suggestions import scope_hint, with_hint
from podthaw_cli.commands.top_nodes import NODE_SORT_KEYS, node_usages
from podthaw_cli.commands.why import ask_why, notices_of
from podthaw_cli.commands.why_past import HistoryCache, with_recent_endings, with_timeline
from podthaw_cli.freshness import is_doubtful
from podthaw_cli.mcp.fitting import FOR_A_PERSON, Answer, Item
from podthaw_cli.mcp.tools import Endings, Findings, History, Question, Recommendations, Usage
from podthaw_cli.render import tables
from podthaw_cli.render.explanation import all_clear, caveats, explanation_document, recent_in_words
from podthaw_cli.render.history import history_of
from podthaw_cli.render.timeline import by_importance
from podthaw_cli.scope import Scope
from podthaw_cli.sizing import Recommendation
from podthaw_cli.times import parse_moment

_MIN_SPAN_SECONDS = 86400  # as recommend's default: nothing is lowered on less
_STEPS = 6  # into which a history's span is divided
_MARK_ORDER = (OOM_KILLED, ENDED_MARK, RESTART_MARK, *FLAG_ORDER)
_CPU = ("millicores", "requestMillicores", "limitMillicores", "throttledPercent")
_MEMORY = ("workingSetBytes", "requestBytes", "limitBytes")
_POINT = ("millicores", "peakMillicores", "throttledPercent", "workingSetBytes", "peakWorkingSetBytes")


def _pick(document: Json, *keys: str) -> Json:
    return {key: document[key] for key in keys if key in document}


def _without(document: Json, *keys: str) -> Json:
    return {key: value for key, value in document.items() if key not in keys}


def _rank(word: str | None, order: Sequence[str]) -> int:
    return order.index(word) if word in order else len(order)


def _facts(backend: Backend) -> Json:
    now = backend.estimated_now()
    return {"scope": backend.where, "asOf": None if now is None else format_time(now)}


def _name(reference: Json) -> str:
    """As the argument `subject` takes it, such as shop/Deployment/web."""
    return "/".join(filter(None, _pick(reference, "namespace", "kind", "name").values()))


def _with_steps_marked(document: Json) -> Json:
    """A remedy's command for the node's shell is left out: it is for a person who is on that node."""
    marked = _without(document, "nextStep", "remedies")
    marked[f"nextStep{FOR_A_PERSON}"] = document.get("nextStep") or None
    remedies = document.get("remedies", ())
    fields = "action", "summary", "destroys", "affects", "affectsUnknown", "wholeNode"
    marked[f"remedies{FOR_A_PERSON}"] = [_pick(remedy, *fields) for remedy in remedies]
    return marked


def _diagnosis(record: StuckPod) -> Json:
    status = record.status
    diagnosis = to_json(status.diagnosis) if status.diagnosis else {}
    return _without(diagnosis, "group", "blocker") | {
        "phase": status.phase,
        "evidenceAt": status.evidence and status.evidence.sampled_at,
        "evidenceGaps": status.evidence and status.evidence.gaps,
    }


def _stuck_item(record: StuckPod) -> Item:
    name = _name({"namespace": record.spec.namespace, "kind": "Pod", "name": record.spec.pod_name})
    diagnosis = _diagnosis(record)
    return Item(_with_steps_marked({"subject": name} | diagnosis), name, diagnosis.get("cause", ""))


def _finding_item(finding: Json, record: StuckPod | None) -> Item:
    """The subject's StuckPod adds the verdict on force deletion, and the remedies."""
    name = _name(finding["subject"])
    affects = sorted(finding["affects"], key=lambda reference: reference["kind"] == "Pod")
    document = finding | {"subject": name, "affects": list(map(_name, affects))}
    document["quotes"] = [quote for quote in finding["quotes"] if quote["text"].rstrip(".") not in finding["summary"]]
    if record:
        document |= _without(_diagnosis(record), *document)
    return Item(_with_steps_marked(document), name, finding["cause"])


def _findings(question: Findings, source: Backend, asked: Scope) -> Answer:
    source, asked = as_it_was_asked(source, asked)
    backend, scope, _, explanation = ask_why(source, asked, question.since or None, HistoryCache())
    explanation = with_recent_endings(backend, scope, with_timeline(backend, explanation))
    document = explanation_document(explanation)
    stuck = {record.spec.pod_uid: record for record in explanation.records}
    records = [stuck.pop(finding.subject.uid or "", None) for finding in explanation.findings]
    sections = {"findings": list(map(_finding_item, document["findings"], records))}
    if blockers := document.get("blockers"):
        sections["deletionBlockers"] = [Item(_with_steps_marked(one), _name(one), one["kind"]) for one in blockers]
    if stuck:
        sections["stuckPods"] = list(map(_stuck_item, stuck.values()))
    if explanation.timeline is not None:
        entries = [document["timeline"][index] for index in by_importance(explanation.timeline)]
        sections["timeline"] = [
            Item(_without(entry, "detail") | {"subject": _name(entry["subject"])}, kind=entry["type"])
            for entry in entries
        ]
    facts = _facts(backend) | _pick(document, "gone")
    if not (explanation.findings or explanation.records or explanation.fate or blockers):
        facts["state"] = all_clear(explanation, backend.where, has_wider_view=False)
    if explanation.recent:
        facts["recentEndings"] = recent_in_words(explanation.recent)
    doubts = [*notices_of(backend, explanation), *caveats(explanation)]
    return Answer(facts, doubts, sections, "subject, namespace, selector or node")


def _figures(status: Json) -> Json:
    cpu, memory = _pick(status.get("cpu", {}), *_CPU), _pick(status.get("memory", {}), *_MEMORY)
    return {"cpu": cpu or None, "memory": memory or None}


def _gravest(conditions: Sequence[Condition]) -> str:
    return conditions[0].type if conditions else ""


def _conditions(status: UsageStatus | NodeStatus, in_full: bool) -> list[str]:
    return [f"{one.type}: {one.message}" if in_full else one.type for one in status.conditions]


def _doubt(status: UsageStatus | NodeStatus, now: float | None) -> str | None:
    return tables.freshness(status, now) if is_doubtful(status, now) else None


def _usage_caveats(noun: str, statuses: dict[str, UsageStatus | NodeStatus], now: float | None) -> list[str]:
    """They count all in scope, also those for which the answer has no room."""
    doubts = {
        "No figures": [name for name, one in statuses.items() if one.cpu is None or one.cpu.millicores is None],
        "Figures that are stale or may be behind": [name for name, one in statuses.items() if is_doubtful(one, now)],
        # Figures from the history have no validUntil, and take their conditions from its marks.
        "No condition was checked": [
            name for name, one in statuses.items() if one.unchecked is None and one.valid_until
        ],
    }
    if unchecked := Counter(condition for one in statuses.values() for condition in one.unchecked or ()):
        doubts[f"Not checked for {listing(unchecked, 4)}"] = [name for name, one in statuses.items() if one.unchecked]
    return [f"{what}: {count(len(names), noun)} ({listing(names, 2)})." for what, names in doubts.items() if names]


def _pod_item(usage: PodUsage, now: float | None, in_full: bool) -> Item:
    name, status = tables.full_usage_name(usage), to_json(usage.status)
    document: Json = {
        "pod": name,
        "freshness": _doubt(usage.status, now),
        "conditions": _conditions(usage.status, in_full),
    }
    document |= _figures(status)
    processes = [_pick(one, "command", "pid", "state", "millicores", "rssBytes") for one in status.get("processes", ())]
    if in_full:
        document |= _pick(to_json(usage.spec), "nodeName", "workload")
        document |= _pick(status, "sampledAt", "io", "pressure", "network", "storage", "gpus", "omittedContainers")
        document["containers"] = [_pick(one, "name") | _figures(one) for one in status.get("containers", ())]
        document["heaviestProcesses"] = processes
    elif processes:
        document["topProcess"] = processes[0]["command"]
    return Item(document, name, _gravest(usage.status.conditions))


def _node_item(node: NodeUsage, now: float | None, in_full: bool) -> Item:
    name, status = node.metadata.name, to_json(node.status)
    document: Json = {
        "node": name,
        "freshness": _doubt(node.status, now),
        "conditions": _conditions(node.status, in_full),
    }
    document |= _pick(status.get("cpu", {}), "millicores")
    document |= _pick(status, "cpus", "memoryWorkingSetBytes", "memoryTotalBytes", "pods")
    if in_full:
        document |= _pick(status, "sampledAt", "pressure")
        document["filesystems"] = [
            _pick(one, "path", "usedBytes", "sizeBytes") for one in status.get("filesystems", ())
        ]
        for key in ("parts", "heaviestPods", "services"):
            document[key] = [_pick(one, "namespace", "name") | _figures(one) for one in status.get(key, ())]
    return Item(document, f"node/{name}", _gravest(node.status.conditions))


def _group_items(usages: list[PodUsage], group_by: str, sort_by: str) -> list[Item]:
    """With the sort by trouble, `usages` has the gravest first, and so a group's first pod is its gravest."""
    groups = tables.group_usages(usages, group_by)
    totals = {name: replace(members[0], status=tables.total_usage(members)) for name, members in groups.items()}
    flags = {name: Counter(c.type for u in members for c in u.status.conditions) for name, members in groups.items()}
    names = sorted(groups, key=lambda name: tables.SORT_KEYS.get(sort_by, tables.SORT_KEYS["cpu"])(totals[name]))
    if sort_by == "trouble":
        names.sort(key=lambda name: _rank(next(iter(flags[name]), None), FLAG_ORDER))
    items = []
    for name in names:
        conditions = [f"{number} {flag}" for flag, number in flags[name].items()]
        document = {group_by: name, "pods": len(groups[name]), "conditions": conditions}
        figures = _figures(to_json(totals[name].status))
        items.append(Item(document | figures, name or "", next(iter(flags[name]), "")))
    return items


def _usage(question: Usage, source: Backend, asked: Scope) -> Answer:
    scope = top.pod_selection(asked)
    backend = source.about(scope)
    by_trouble = question.sort_by == "trouble"
    sort_by = "cpu" if by_trouble else question.sort_by
    if scope.kind == NODE.name and question.group_by == "pod" and not (question.at or scope.selector):
        nodes = sorted(node_usages(backend, scope), key=lambda node: NODE_SORT_KEYS[sort_by](node.status))
        if by_trouble:
            nodes.sort(key=lambda node: not node.status.conditions)
        now = backend.now()
        doubts = _usage_caveats("node", {node.metadata.name: node.status for node in nodes}, now)
        items = [_node_item(node, now, in_full=len(nodes) == 1) for node in nodes]
        return Answer(_facts(backend), [*backend.notices, *doubts], {"nodes": items}, "subject or sort_by")
    past = PastUsage(backend, scope, question.at) if question.at else None
    usages = tables.sort_usages(top.pod_usages(backend, scope, past), sort_by)
    if by_trouble:
        usages.sort(key=lambda usage: _rank(_gravest(usage.status.conditions), FLAG_ORDER))
    now = past.at if past else backend.now()
    doubts = _usage_caveats("pod", {tables.full_usage_name(usage): usage.status for usage in usages}, now)
    if past or backend.listed_pods is None:
        doubts.append(NOT_FLAGGED)
    if not usages and (hint := scope_hint(backend, dataclasses.replace(scope, kind=None))):
        doubts.append(hint)
    if question.group_by == "pod":
        sections = {"pods": [_pod_item(usage, now, in_full=len(usages) == 1) for usage in usages]}
    else:
        sections = {f"{question.group_by}s": _group_items(usages, question.group_by, question.sort_by)}
    facts = _facts(backend) | ({"asOf": format_time(past.at)} if past else {})
    return Answer(facts, [*backend.notices, *doubts], sections, "subject, namespace, selector, node or group_by")


def _whole_span(node: str, past: PodPast) -> Json:
    """The command's document, with one point for the whole span."""
    steps = {key: [merge_steps(steps)] for key, steps in past.steps.items() if steps}
    document = to_json(history_of(node, replace(past, steps=steps, marks=[])))
    summary = _pick(document, "namespace", "name", "nodeName", "ending") | next(iter(document["points"]), {})
    for key in ("containers", "services"):
        parts = [_pick(part, "name") | _pick(part["points"][0], *_POINT) for part in document.get(key, ())]
        if len(parts) > 1:
            summary[key] = sorted(parts, key=lambda part: -part.get("peakWorkingSetBytes", 0))
    return summary


def _point_items(node: str, past: PodPast) -> list[Item]:
    """The newest first."""
    if not (steps := past.steps.get(WHOLE)):
        return []
    downsampler = Downsampler(max(1, (steps[-1].until - steps[0].at) // (_STEPS - 1)))
    for step in steps:
        downsampler.add(WHOLE, step)
    points = history_of(node, replace(past, steps=downsampler.steps(), marks=[])).points
    return [Item(_pick(to_json(point), "at", "observedSeconds", *_POINT)) for point in reversed(points)]


def _history(question: History, backend: Backend, scope: Scope) -> Answer:
    found = history.read_history(backend, scope, question.since or None, question.until or None, None, "json")
    totals = sorted((_whole_span(*entry) for entry in found.pasts), key=lambda one: -one.get("peakWorkingSetBytes", 0))
    is_alone = len(totals) == 1
    if not is_alone:
        totals = [_without(one, "busiestProcesses", "largestProcess", "containers") for one in totals]
    marks: list[Json] = [
        to_json(mark) | {"pod": None if is_alone else past.run.name}
        for node, past in found.pasts
        for mark in history_of(node, replace(past, steps={}, marks=list(each_ending_once(past.marks)))).marks
    ]
    marks.sort(key=lambda mark: (_rank(mark["type"], _MARK_ORDER), -parse_time(mark["at"])))
    sections = {
        "totals": [Item(one, one["name"]) for one in totals],
        "marks": [Item(mark, kind=mark["type"]) for mark in marks],
    }
    if is_alone:
        sections["points"] = _point_items(*found.pasts[0])
    doubts = [*found.notices, *found.late_start]
    return Answer(_facts(backend), doubts, sections, "one pod as the subject, since or until")


def _ending_item(snapshot: PodSnapshot, in_full: bool) -> Item:
    spec, status = snapshot.spec, to_json(snapshot.status)
    name = tables.namespaced_name(spec.namespace, spec.workload or spec.pod_name)
    # The message tells in words what the ending's other fields hold.
    fields = "container", "by", "reason", "isLikely", "exitCode", "signal", "count", "at", "message"
    document: Json = {"subject": name, "lastPod": spec.pod_name} | _pick(status["ending"], *fields)
    if document["count"] > 1:
        document |= _pick(status["ending"], "firstAt")
    if in_full:
        document |= {"nodeName": spec.node_name, "justBefore": _figures(status) if "cpu" in status else None}
    return Item(document, name, document["by"])


def _endings(question: Endings, backend: Backend, scope: Scope) -> Answer:
    records = snapshots.read_snapshots(backend, scope)
    doubts = [] if records else [snapshots.why_there_are_none(backend, scope)]
    since = 0
    if question.since:
        if (now := backend.estimated_now()) is None:
            raise UnusableInput(f"since needs a clock, and there is no time {backend.where}")
        since = parse_moment("since", question.since, now)
    endings = [(one.status.ending, one) for one in reversed(records) if one.status.ending]
    endings = [(ending, one) for ending, one in endings if parse_time(ending.at) >= since]
    endings.sort(key=lambda entry: gravity(entry[0].by))
    sections = {"endings": [_ending_item(one, in_full=bool(scope.name)) for _, one in endings]}
    # The OOM kill of a child process ends no container, and so has no ending.
    kills = [one for one in reversed(records) if one.status.oom and not one.status.ending]
    if kills := [one for one in kills if not one.status.sampled_at or parse_time(one.status.sampled_at) >= since]:
        sections["oomKills"] = list(map(_oom_item, kills))
    doubts.append("Endings are recorded only while a sidecar runs on the node. findings also reads the pods' statuses.")
    return Answer(_facts(backend), [*backend.notices, *doubts], sections, "subject, namespace or since")


def _oom_item(snapshot: PodSnapshot) -> Item:
    assert snapshot.status.oom
    name = tables.namespaced_name(snapshot.spec.namespace, snapshot.spec.pod_name)
    return Item({"pod": name, "at": snapshot.status.sampled_at, "message": describe_oom(snapshot.status.oom)}, name)


def _urgency(item: Recommendation) -> tuple[int, int, float]:
    """OOM kills first, then throttling, then the largest change of a request, with a core worth 4 GiB."""
    old, new = item.current, item.recommended or item.current
    cores = abs((new.request_millicores or 0) - (old.request_millicores or 0)) / 1000
    memory = abs((new.request_bytes or 0) - (old.request_bytes or 0)) / (4 << 30)
    return -(item.used.oom_kills or 0), -((item.used.throttled_percent or 0) // 10), -(cores + memory)


def _recommendation_item(item: Recommendation) -> Item:
    name, document = f"{item.namespace}/{item.workload}", to_json(item)
    fields = "container", "pods", "observedSeconds", "used", "current", "raisesOnly"
    # The notes are the caveats of the amounts, so they are shown whole or not at all, as a step is.
    proposal = document.get("recommended", {}) | {"notes": " ".join(item.notes) or None}
    return Item({"subject": name} | _pick(document, *fields) | {f"recommended{FOR_A_PERSON}": proposal}, name)


def _recommendations(question: Recommendations, source: Backend, scope: Scope) -> Answer:
    advice = recommend.read_advice(source, scope, question.since or "14d", _MIN_SPAN_SECONDS)
    doubts = [*advice.notices, *advice.backend.notices, *recommend.short_watch_notes(advice.items)]
    if not advice.items:
        raise NotFound(with_hint(f"no container has a history {source.where}.", scope_hint(advice.backend, scope)))
    items = list(map(_recommendation_item, sorted(advice.items, key=_urgency)))
    return Answer(_facts(advice.backend), doubts, {"recommendations": items}, "subject, namespace or selector")


def answer(question: Question, source: Backend, scope: Scope) -> Answer:
    match question:
        case Findings():
            return _findings(question, source, scope)
        case Usage():
            return answer_about(source, scope, top.TAKES, partial(_usage, question))
        case History():
            return answer_about(source, scope, history.TAKES, partial(_history, question))
        case Endings():
            return answer_about(source, scope, snapshots.TAKES, partial(_endings, question))
        case Recommendations():
            return answer_about(source, scope, recommend.TAKES, partial(_recommendations, question))
