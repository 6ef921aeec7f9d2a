"""The example recording, and the picture of why's answer from it."""

import json
from xml.etree import ElementTree

from scripts import pictures
from tests.support.in_process import in_process


def words_of(picture):
    texts = ElementTree.fromstring(picture).iter("{http://www.w3.org/2000/svg}text")
    return "".join("".join(text.text or "" for text in texts).split())


def test_the_picture_has_all_of_the_answer_as_text_and_fetches_nothing():
    picture, printed = pictures.why(), in_process("why", "-n", "default", "--from", str(pictures.RECORDING))
    assert "BlockedIO" in printed.out and "".join((printed.out + printed.err).split()) in words_of(picture)
    assert "url(http" not in picture.replace('"', "")


def test_markup_in_an_answer_stays_text(tmp_path):
    message = "<script>alert(1)</script> [bold]&"
    waiting = {"reason": "CreateContainerError", "message": message}
    status = {"phase": "Pending", "containerStatuses": [{"name": "app", "state": {"waiting": waiting}}]}
    spec = {"nodeName": "node1", "containers": [{"name": "app"}]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a", "namespace": "default", "uid": "1"}}
    (saved := tmp_path / "pod.json").write_text(json.dumps(pod | {"spec": spec, "status": status}))
    assert message.replace(" ", "") in words_of(pictures.why(saved))


def test_the_example_shows_the_demos_troubles_and_not_podthaws_own_work():
    """`DEMO_KEEP=docs/examples make demo` renews it."""
    recording = ("--from", str(pictures.RECORDING))
    causes = {finding["cause"] for finding in json.loads(in_process("why", "-o", "json", *recording).out)["findings"]}
    assert causes >= {"SecretNotFound", "Throttled", "OOMKilled", "BlockedIO"}
    assert "billing" in in_process("top", *recording).out.splitlines()[1]


def test_a_stuck_pod_that_a_nodes_finding_affects_too_is_printed_once():
    printed = in_process("why", "--from", str(pictures.RECORDING)).out
    assert "TasksHung" in printed and printed.count("BlockedIO") == 1


def test_a_condition_does_not_seem_to_have_begun_with_the_recording():
    printed = in_process("why", "billing", "--from", str(pictures.RECORDING)).out
    assert "pod/billing -n default: Throttled\n" in printed
