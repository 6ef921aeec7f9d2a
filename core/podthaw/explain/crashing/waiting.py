"""The stage `init_container_waits`: an init container that runs on and on, and what it waits for."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from podthaw.api.checkup import Checkup, Standstill, WaitObject
from podthaw.api.evidence import Quote
from podthaw.bundle.model import Subject
from podthaw.explain.crashing.dependencies import Address, address_in, target_of
from podthaw.explain.crashing.endings import is_sidecar
from podthaw.explain.crashing.log_entries import Level, entries_of
from podthaw.explain.crashing.log_errors import LogError, deciding_error, last_message
from podthaw.explain.crashing.log_findings import log_finding
from podthaw.explain.crashing.log_patterns import CONNECTION_CAUSES, NAME_CAUSES, LogCause
from podthaw.explain.crashing.log_steps import READ_THE_LOG
from podthaw.explain.engine import Result
from podthaw.explain.finding import CauseWord, Finding, Includes
from podthaw.explain.patterns import first_group
from podthaw.explain.pod_context import PodContext
from podthaw.explain.probes.node_view import wait_in_words
from podthaw.explain.running.checkups import (
    as_seen,
    checkup_of,
    telling_waits,
    what_it_waits_for,
    what_the_daemon_set_adds,
)
from podthaw.explain.running.peers import name_peer
from podthaw.kube.pods import ContainerStatus
from podthaw.reading import Unread, value_or
from podthaw.text import duration_in_words, printable

_QUIET_SECONDS = 5  # most init containers are done by then, and cost no request
_STUCK_SECONDS = 60  # for one that its node has seen waiting for a peer or a lock
_WAITING_SECONDS = 120  # for one that says that it waits
_WORKING_SECONDS = 300  # for one that may be at work
_LAST_LINES = 6
_MIN_FAILURES = 3
# Waiting does not mend these.
_DEFINITE = (
    LogCause.NO_SUCH_SERVICE,
    LogCause.NO_SUCH_SERVICE_PORT,
    LogCause.LOGIN_REFUSED,
    LogCause.RBAC_FORBIDDEN,
    LogCause.PROGRAM_NOT_FOUND,
    LogCause.CERTIFICATE_UNTRUSTED,
    LogCause.CERTIFICATE_EXPIRED,
    LogCause.CERTIFICATE_WRONG_NAME,
)
# waiting for db    db:5432 - no response    Postgres is unavailable - sleeping
_WAITS = re.compile(
    r"(?i)\bwait(?:ing|s)?\b|no response|not (?:yet )?(?:ready|available|up)|unavailable|retrying|sleeping"
)
_AWAITED = re.compile(
    r"(?:wait(?:ing)? (?:\d{1,6} seconds )?(?:for|on) (?:the )?(?:service[ /])?['\"]?|^(?=\S{1,253} (?:is )?(?:not|unavailable)))"
    r"([a-z][a-z\d-]{0,62}(?:\.[a-z\d-]{1,63}){0,5})"
)
# Name: db.shop.svc.cluster.local        ** server can't find db.cluster.local: NXDOMAIN
_RESOLVED = re.compile(r"Name:\s{1,8}([\w-]{1,63})\.")
_SEARCHED_IN_VAIN = re.compile(r"can't find ([\w-]{1,63})\.\S{1,253}: NXDOMAIN")
_LOOKUP_LINES = 30

_FOR_WAITING = f"Bring up what it waits for, or correct the address that it tries. Its command is in `kubectl describe pod {{pod}} -n {{namespace}}`, and its output in {READ_THE_LOG}."
_FOR_A_SERVICE = "Check that the Service has ready pods, that the init container tries the right port, and that no NetworkPolicy is in the way: `kubectl describe service {service} -n {service_namespace}`."
_FOR_NSLOOKUP = "Have it look up the full name, which ends in .svc.cluster.local, or test the port with `nc -z` in place of nslookup."
_FOR_RETRYING = f"Mend what it fails at, since it tries until that works. Read its output: {READ_THE_LOG}."
_FOR_A_PEER = (
    "Check that something answers at that address, and that no NetworkPolicy or firewall drops the pod's packets."
)
_FOR_BLOCKED = "Free what it waits for. `kubectl podthaw inspect {pod} -n {namespace}` lists every thread's wait."
_FOR_RUNNING = f"See whether it gets on: {READ_THE_LOG}. If it is meant to keep running, make it a sidecar with restartPolicy: Always."


class InitCause(CauseWord):
    WAITS = "InitContainerWaits"
    RUNS_ON = "InitContainerNeverEnds"


def _waiting_line(lines: list[Quote]) -> LogError | None:
    """One that names an address, if there is one."""
    waiting = [entry for entry in reversed(entries_of(lines)[-_LAST_LINES:]) if _WAITS.search(entry.message)]
    if not waiting:
        return None
    best = next((entry for entry in waiting if address_in([entry.message])), waiting[0])
    return LogError(LogCause.DEPENDENCY_UNAVAILABLE, best.line, best.message, is_doubtful=True)


def _waits(context: PodContext, name: str, lead: str, said: LogError) -> Finding:
    summary = f'{lead}. It waits for something: "{said.gist}".'
    if address_in([said.message]):
        finding = log_finding(context, name, said, lead)
        if finding.cause in _DEFINITE or finding.caused_by:
            return finding
    # A bare word may be no host at all, so it counts only if a Service has that name.
    awaited = _AWAITED.search(said.message.lower())
    target = target_of(context, Address(awaited[1])) if awaited else None
    if target is None or target.service is None:
        step = context.step(_FOR_WAITING, container=name)
        return context.finding(InitCause.WAITS, summary, step, quotes=[said.line], variant=name)
    summary = f'{lead}. It waits for the Service {target.name}: "{said.gist}".'
    step = context.step(_FOR_A_SERVICE, service=target.name, service_namespace=target.namespace)
    service = Subject.of_object(target.service)
    return context.finding(InitCause.WAITS, summary, step, quotes=[said.line], variant=name, caused_by=service)


def _misled_by_nslookup(context: PodContext, name: str, lead: str, lines: list[Quote]) -> Finding | None:
    """BusyBox's nslookup fails if any domain of the search path lacks the name, though another has it."""
    last = lines[-_LOOKUP_LINES:]
    missed = {first_group(_SEARCHED_IN_VAIN, line.text) for line in last} - {""}
    answers = [line for line in last if first_group(_RESOLVED, line.text) in missed]
    if not answers or not missed <= {first_group(_RESOLVED, line.text) for line in answers}:
        return None
    summary = (
        f"{lead}. It waits for the name {first_group(_RESOLVED, answers[-1].text)}, which does resolve, but nslookup "
        "fails because other domains of the search path answer NXDOMAIN."
    )
    return context.finding(InitCause.WAITS, summary, _FOR_NSLOOKUP, quotes=answers[-1:], is_likely=True, variant=name)


def _retries(context: PodContext, name: str, lead: str, lines: list[Quote], error: LogError) -> Finding | None:
    if sum(entry.level >= Level.ERROR for entry in entries_of(lines)[-2 * _LAST_LINES :]) < _MIN_FAILURES:
        return None
    summary = f'{lead}. It fails again and again: "{error.gist}".'
    step = context.step(_FOR_RETRYING, container=name)
    return context.finding(InitCause.WAITS, summary, step, quotes=[error.line], is_likely=True, variant=name)


def _waits_for_a_peer(context: PodContext, name: str, lead: str, checkup: Checkup) -> Finding | None:
    address = printable(checkup.peers[0])
    host, _, port = address.rpartition(":")
    named = name_peer(context, host.strip("[]"))
    if named:
        peer = f"{named.name} ({address})"
    elif port == "53":
        peer = f"the DNS server {address}"
    else:
        peer = address
    summary = f"{lead}. {as_seen(context, checkup, f'It waited for an answer from {peer}.')}"
    subject = named.subject if named else None
    step = _FOR_A_PEER
    if named and named.service and subject:
        step = context.step(_FOR_A_SERVICE, service=subject.name, service_namespace=subject.namespace or "")
    return context.finding(InitCause.WAITS, summary, step, variant=name, caused_by=subject)


def _seen_waiting(context: PodContext, name: str, lead: str, checkup: Checkup) -> Finding | None:
    """One that uses the CPU is getting on, though a thread of it may wait, as in a download."""
    if not checkup.is_idle:
        return None
    gravest = next(iter(telling_waits(checkup)), None)
    is_stuck = gravest is not None and gravest.standstill in (Standstill.DEADLOCKED, Standstill.BLOCKED)
    if checkup.peers and not (is_stuck and gravest and gravest.kind != WaitObject.SOCKET):
        return _waits_for_a_peer(context, name, lead, checkup)
    if gravest is None or not is_stuck:
        return None
    state = "deadlocked" if gravest.standstill == Standstill.DEADLOCKED else "blocked"
    seen = as_seen(context, checkup, f"It was {state}: {wait_in_words(gravest)}.")
    return context.finding(InitCause.WAITS, f"{lead}. {seen}", context.step(_FOR_BLOCKED), variant=name)


def _seen_asleep(context: PodContext, name: str, lead: str, checkup: Checkup) -> Finding | None:
    """A script that tries something in a loop spends nearly all of its time in `sleep`."""
    waits = checkup.waits or []
    parent = next((wait for wait in waits if wait.kind == WaitObject.CHILD), None)
    is_asleep = all(wait.standstill == Standstill.RESTS for wait in waits) and any(w.command == "sleep" for w in waits)
    if parent is None or not is_asleep:
        return None
    seen = as_seen(context, checkup, f"It slept, as a script does between two tries: {wait_in_words(parent)}.")
    step = context.step(_FOR_WAITING, container=name)
    return context.finding(InitCause.WAITS, f"{lead}. {seen}", step, is_likely=True, variant=name)


def _explain(context: PodContext, status: ContainerStatus) -> Iterator[Result]:
    bundle, name = context.bundle, status.name
    started = status.running_since or context.pod.status.start_time
    if not bundle.is_saved and not bundle.has_lasted(started, _QUIET_SECONDS):  # a dump's clock can stop at its start
        return
    seconds = bundle.seconds_since(started)
    how_long = (
        f"has run for {duration_in_words(seconds)}" if seconds and seconds >= _QUIET_SECONDS else "is still running"
    )
    lead = f"Init container {name} {how_long}, and holds up the pod's start"
    reading = context.log(name)
    lines = value_or(reading, [])
    error, said = deciding_error(lines), _waiting_line(lines)
    finding = None
    if error and error.is_known:
        is_still_tried = said is not None or error.repeats > 1 or error.cause in CONNECTION_CAUSES + NAME_CAUSES
        finding = log_finding(context, name, error, lead) if is_still_tried else None
    if said and (finding is None or (finding.cause in CONNECTION_CAUSES and not finding.caused_by)):
        waits = _waits(context, name, lead, said)
        finding = waits if finding is None or waits.caused_by or waits.cause in _DEFINITE else finding
    finding = _misled_by_nslookup(context, name, lead, lines) or finding
    finding = finding or (_retries(context, name, lead, lines, error) if error else None)
    patience = _WAITING_SECONDS
    if checkup := checkup_of(context, status):
        # A log that names a known error or a Service says more than the kernel can.
        is_vague = finding is None or (finding.cause == InitCause.WAITS and not finding.caused_by)
        if is_vague and (seen := _seen_waiting(context, name, lead, checkup)):
            finding = replace(seen, quotes=finding.quotes if finding else [])
            patience = _STUCK_SECONDS
        finding = finding or _seen_asleep(context, name, lead, checkup)
    if finding and (finding.cause in _DEFINITE or bundle.has_lasted(started, patience)):
        yield finding
    elif finding and finding.caused_by:
        yield Includes(finding.caused_by)  # which tells nothing unless the dependency is broken
    elif bundle.has_lasted(started, _WORKING_SECONDS):
        last = error or last_message(lines)
        words = "Its log could not be read" if isinstance(reading, Unread) else "Its log is empty"
        if last:
            words = f'It logged "{last.gist}"'
        summary = f"{lead}. {words}.{what_it_waits_for(context, status)}"
        step = context.step(_FOR_RUNNING, container=name) + what_the_daemon_set_adds(context)
        quotes = [last.line] if last else []
        yield context.finding(InitCause.RUNS_ON, summary, step, quotes=quotes, is_likely=True, variant=name)


def init_container_waits(context: PodContext) -> Iterator[Result]:
    pod = context.pod
    for status in pod.status.init_container_statuses:
        if status.state.running and not pod.finished and not is_sidecar(pod, status.name):
            yield from _explain(context, status)
