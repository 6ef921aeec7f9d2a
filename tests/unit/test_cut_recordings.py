"""`capture` cut to a namespace or a workload: the replay's findings, and what the file must not hold."""

import json
import re
import tarfile

import pytest

from podthaw.api.record import digest
from podthaw.bundle.cutting import Aliases
from podthaw.bundle.model import Subject
from podthaw_cli.commands import capture_answers
from tests.support.faults import ALL_FAULTS, DRAIN
from tests.support.in_process import in_process
from tests.support.kube import TOP

RECORDINGS = TOP / "tests/recordings"
QUICK = ("probe-port", "bad-revision", "no-memory-left", "volume-too-small", "webhook-gone", "kubelet-down")


def answer(path, *question):
    return json.loads(in_process("why", *question, "--from", path, "-o", "json").out)


def cut(tmp_path, source, *arguments):
    path = tmp_path / f"cut-{len(list(tmp_path.iterdir()))}.tar.gz"
    in_process("capture", path, *arguments, "--from", source)
    return path


def text_of(path):
    with tarfile.open(path) as archive:
        return "\n".join(f"{one.name}\n{archive.extractfile(one).read().decode()}" for one in archive if one.isfile())


def causes(document):
    return [(finding["subject"], finding["cause"], finding["certainty"]) for finding in document["findings"]]


@pytest.mark.parametrize(
    "name",
    [pytest.param(f.name, marks=() if f.name in QUICK else pytest.mark.slow) for f in ALL_FAULTS if f is not DRAIN],
)
def test_a_cut_gives_the_findings_of_what_it_was_cut_from(name, tmp_path):
    source, namespace = RECORDINGS / f"why/{name}.tar.gz", f"why-{name}"
    expected = causes(answer(source, "-n", namespace))
    assert expected and causes(answer(cut(tmp_path, source, "-n", namespace, "--logs"))) == expected


def test_logs_come_only_on_request_and_a_finding_that_goes_with_them_is_told(tmp_path):
    source, scope = RECORDINGS / "why/ready-and-refused.tar.gz", ("-n", "why-ready-and-refused")
    with_logs = cut(tmp_path, source, *scope, "--logs")
    assert "password authentication" in text_of(with_logs)
    for path in (cut(tmp_path, source, *scope), cut(tmp_path, with_logs)):
        assert "password authentication" not in text_of(path)
        unchecked = str(answer(path, "deploy/web")["unchecked"])
        assert "--logs" in unchecked and "found LoginRefused for deployment/web" in unchecked
        assert in_process("why", "--from", path).out.startswith("It is not known whether all is well")
        in_process("check", "--from", path, "--ignore=history", status=1)


def test_a_changed_command_is_told_and_not_kept(tmp_path):
    path = cut(tmp_path, RECORDINGS / "why/bad-revision.tar.gz", "deploy/web", "-n", "why-bad-revision")
    assert "exec cat" not in text_of(path) and "sleep 3600" not in text_of(path) and "packed" not in text_of(path)
    assert answer(path)["findings"][0]["change"]["fields"] == ["command changed"]


def test_no_environment_value_hook_or_last_words_are_kept(tmp_path):
    container = {"name": "app", "image": "web:1", "env": [{"name": "MODE", "value": "s3cr3t-value"}]}
    template = {"spec": {"containers": [container | {"args": ["s3cr3t-argument"]}]}}
    ended = {"terminated": {"exitCode": 1, "reason": "Error", "message": "s3cr3t-last-words"}}
    hook = 'Exec lifecycle hook ([sh -c s3cr3t-hook]) for Container "app" in Pod "web" failed'
    metadata = {"name": "web", "namespace": "shop", "uid": "1", "annotations": {"note": "s3cr3t-note"}}
    pod = {"kind": "Pod", "metadata": metadata, "spec": template["spec"]}
    pod["status"] = {"phase": "Failed", "containerStatuses": [{"name": "app", "state": ended}]}
    selector = {"selector": {"matchLabels": {"app": "web"}}, "replicas": 1, "template": template}
    owner = {"kind": "Deployment", "name": "web", "uid": "2", "controller": True}
    deployment = {"kind": "Deployment", "metadata": metadata | {"uid": "2"}, "spec": selector}
    revision = metadata | {"name": "web-1", "uid": "3", "labels": {"app": "web"}, "ownerReferences": [owner]}
    replicas = {"kind": "ReplicaSet", "metadata": revision, "spec": selector}
    event = {"kind": "Event", "involvedObject": metadata | {"kind": "Pod"}, "reason": "Failed", "message": hook}
    (saved := tmp_path / "saved.json").write_text(
        json.dumps({"kind": "List", "items": [pod, deployment, replicas, event]})
    )
    text = text_of(cut(tmp_path, saved, "-n", "shop"))
    assert "web-1" in text and "lifecycle hook" in text
    assert "s3cr3t" not in text and digest("s3cr3t-value") not in text


def test_a_workloads_cut_names_no_other_pod_and_is_about_that_workload(tmp_path):
    source = RECORDINGS / "why/init-waits.tar.gz"
    path = cut(tmp_path, source, "deploy/web", "-n", "why-init-waits", "--logs")
    with tarfile.open(source) as archive:
        [other] = {part for name in archive.getnames() for part in name.split("/") if part.startswith("ledger-")}
    assert other not in text_of(path)
    assert causes(answer(path)) == causes(answer(source, "deploy/web", "-n", "why-init-waits"))
    assert "was cut to deployment/web" in in_process("why", "-n", "bank", "--from", path, status=2).err


def test_a_workloads_cut_keeps_its_own_service_and_no_other_applications_name(tmp_path):
    source = TOP / "docs/examples/shop.tar.gz"
    path = cut(tmp_path, source, "deploy/web", "-n", "shop", "--logs")
    assert answer(path)["findings"] == answer(source, "deploy/web", "-n", "shop")["findings"]
    assert "the Service web sends to it" in str(answer(path)) and not re.search("orders|cart", text_of(path))


def nodes_pods(source):
    with tarfile.open(source) as archive:
        [name] = [name for name in archive.getnames() if name.endswith("pods.json")]
        return [pod["metadata"] for pod in json.load(archive.extractfile(name))["items"]]


@pytest.mark.parametrize("name", ["fuse-shared-v2", "held-volume-v2", "csi-gone-v2", "finalizer-v2"])
def test_a_cut_of_a_node_keeps_each_verdict_and_no_neighbours_name(name, tmp_path):
    source = RECORDINGS / f"{name}.tar.gz"
    pods = nodes_pods(source)
    own = [pod for pod in pods if "deletionTimestamp" in pod][-1]
    [before] = answer(source, own["name"], "-n", own["namespace"])["items"]
    path = cut(tmp_path, source, own["name"], "-n", own["namespace"])
    for question in ((), ("-A",), ("pods", "-A")):
        for after in answer(path, *question)["items"]:
            assert after["spec"] == before["spec"]
    [after] = answer(path)["items"]
    for field in ("cause", "forceDelete"):
        assert after["status"]["diagnosis"][field] == before["status"]["diagnosis"][field]
    text = text_of(path)
    names = {pod["name"] for pod in pods if pod["name"] not in own["name"]}
    names |= {pod["namespace"] for pod in pods} - {own["namespace"], "podthaw-system", "kube-system", "default"}
    assert len(names) > 1 and [name for name in names if re.search(rf'"{name}"|/{name}\b(?!-)', text)] == []
    assert "/proc/" not in "".join(tarfile.open(path).getnames())  # noqa: SIM115


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: text.replace('"at":1', '"at":1e300,"x":1', 1),
        lambda text: text.replace('"creationTimestamp":"', '"creationTimestamp":"x'),
    ],
)
def test_damaged_answers_refuse_the_recording(damage, tmp_path):
    folder = tmp_path / "cut"
    in_process("capture", folder, "-n", "why-probe-port", "--from", RECORDINGS / "why/probe-port.tar.gz")
    (folder / "answers.json").write_text(damage((folder / "answers.json").read_text()))
    assert "answers.json cannot be read" in in_process("why", "--from", folder, status=2).err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-n", "shop", "--local"], "record it whole"),
        (["--logs"], "--logs needs -n"),
        (["--visit"], "give --node"),
        (["svc/web", "-n", "why-probe-port", "--from", RECORDINGS / "why/probe-port.tar.gz"], "a workload or a pod"),
        (["deploy/wbe", "-n", "why-probe-port", "--from", RECORDINGS / "why/probe-port.tar.gz"], "no Deployment wbe"),
        (["-n", "bank", "--from", RECORDINGS / "why/probe-port.tar.gz"], "bank"),
    ],
)
def test_what_cannot_be_cut_is_refused(arguments, words, tmp_path):
    assert words in in_process("capture", tmp_path / "cut", *arguments, status=2).err
    assert not (tmp_path / "cut").exists()


def test_a_holder_outside_the_cut_loses_its_name_and_keeps_its_part(tmp_path):
    source = RECORDINGS / "held-volume-v2.tar.gz"
    [before] = answer(source, "volume")["items"]
    [holder] = before["status"]["evidence"]["holders"]
    path = cut(tmp_path, source, "volume", "-n", before["spec"]["namespace"])
    assert holder["unit"] not in text_of(path) and f"{holder['command']} (PID" not in text_of(path)
    assert re.search(
        r"other-\d \(PID 906\) of other-\d has its working directory", in_process("why", "--from", path).out
    )


@pytest.mark.parametrize(
    ("pod", "kept", "left_out"),
    [
        ("deleted", ["/tmp/spool", "disk_writer"], ["/log ", '"log"']),
        ("log", ["A disk of the node is filling up"], ["/tmp/spool", "/deleted", '"deleted"']),
    ],
)
def test_a_nodes_finding_keeps_its_details_only_in_the_culprits_cut(pod, kept, left_out, tmp_path):
    source = RECORDINGS / "sick-nodes/disk-deleted.tar.gz"
    path = cut(tmp_path, source, pod, "-n", "test-9x67p")
    assert causes(answer(path)) == causes(answer(source, pod))
    assert all(words in str(answer(path)["findings"]) for words in kept)
    assert [words for words in left_out if words in text_of(path)] == []


@pytest.mark.parametrize("name", ["why/probe-port", "why/no-memory-left", "why/volume-too-small", "fuse-v2"])
def test_a_neighbour_with_an_everyday_name_changes_no_sentence_and_no_command(name, tmp_path, monkeypatch):
    everyday = "a node memory storage volume image port probe service deployment kubectl echo sys fuse release 8080"
    others = [Subject("Namespace", word) for word in everyday.split()]
    source = RECORDINGS / f"{name}.tar.gz"
    namespace = name.replace("/", "-") if "/" in name else answer(source, "fuse")["items"][0]["spec"]["namespace"]
    alone = in_process("why", "--from", cut(tmp_path, source, "-n", namespace, "--logs")).out
    monkeypatch.setattr(capture_answers, "_others", lambda backend, cut: others)
    among_others = in_process("why", "--from", cut(tmp_path, source, "-n", namespace, "--logs")).out
    assert "Next step" in alone and re.sub(r"other-\d+", "", among_others) == re.sub(r"other-\d+", "", alone)


def test_an_everyday_name_is_replaced_where_it_stands_as_a_name():
    aliases = Aliases({"shop", "web"}, "shop")
    aliases.namespaces |= {"storage", "service"}
    aliases.hide("storage", "service", "node", "cache")
    text = 'storage/cache, shop/cache, pod "cache", db.storage.svc, -n storage, cache_storage(1), node (PID 7)'
    assert not re.search("storage|cache|node", str(aliases.replaced_in({"message": text, "name": "node"})))
    prose = {
        "message": "The node has no storage for service/web: see node/n1, /var/cache and storage.k8s.io",
        "resource": "node",
    }
    assert aliases.replaced_in(prose) == prose


def test_a_neighbours_name_stays_in_the_pods_own_paths(tmp_path):
    container = {"name": "app", "image": "web:1", "volumeMounts": [{"name": "v", "mountPath": "/mnt/ledger"}]}
    spec = {"containers": [container], "nodeSelector": {"pool": "payroll"}}
    pods = [
        {"kind": "Pod", "metadata": {"name": name, "namespace": namespace, "uid": name}, "spec": spec}
        for name, namespace in (("web", "shop"), ("ledger", "payroll"))
    ]
    (saved := tmp_path / "saved.json").write_text(json.dumps({"kind": "List", "items": pods}))
    text = text_of(cut(tmp_path, saved, "-n", "shop"))
    assert "/mnt/ledger" in text and '"pool":"payroll"' in text


def test_a_probes_query_reaches_neither_a_recording_nor_a_ticket(tmp_path):
    folder = tmp_path / "saved"
    with tarfile.open(RECORDINGS / "why/probe-port.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        path.write_text(path.read_text().replace("/healthz", "/healthz?k=s3cr3t"))
    page = in_process("why", "--from", folder, "-o", "markdown").out
    assert "ProbeWrongPort" in page and "connection refused" in page and "s3cr3t" not in page
    text = text_of(cut(tmp_path, folder, "-n", "why-probe-port"))
    assert "/healthz?***" in text and "s3cr3t" not in text


def test_the_nodes_own_helper_keeps_its_name(tmp_path):
    source = RECORDINGS / "nfs-unmount-v2.tar.gz"
    namespace = answer(source)["items"][0]["spec"]["namespace"]
    assert "umount.nfs4 (PID" in in_process("why", "--from", cut(tmp_path, source, "-n", namespace)).out


def test_a_cut_with_no_figures_says_why(tmp_path):
    path = cut(tmp_path, RECORDINGS / "why/probe-port.tar.gz", "-n", "why-probe-port")
    assert "was cut where no sidecar" in in_process("top", "--from", path, status=2).err
