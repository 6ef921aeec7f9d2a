"""The reports for CI that `check` makes from its Findings."""

from xml.etree import ElementTree

from hypothesis import given
from hypothesis import strategies as st

from podthaw.bundle.model import Subject
from podthaw.explain.finding import Finding
from podthaw_cli.render.check import SAVED_FILE, as_junit, as_markdown
from tests.support.markdown import parsed

WEB = Subject("Pod", "web", "shop", "uid-1")


@given(st.text(st.characters(), max_size=30))
def test_reports_for_ci_keep_any_text_as_text(text):
    findings = [Finding(WEB, "OOMKilled", f"<b>|[x](http://y) @team\n{text}")]
    assert len(ElementTree.fromstring(as_junit(findings, [], [text]).encode()).findall("*/testcase/failure")) == 1
    page = parsed(as_markdown(findings, text, [text]))
    assert page.blocks.count("td_open") == 4 and page.blocks.count("list_item_open") == 1
    assert "<b>|[x](http://y)" in page.text and "@team" in "".join(page.code)


def test_each_subject_is_one_test_case():
    findings = [
        Finding(WEB, "OOMKilled", "It was killed."),
        Finding(WEB, "CrashLooping", "It keeps ending.", "Read its log."),
        Finding(Subject("Node", "worker"), "NotMeasured", "It did not answer."),
        Finding(Subject("Node", ""), "NotMeasured", "There is no history."),
        Finding(SAVED_FILE, "NotMeasured", "It is cut short."),
    ]
    suite = ElementTree.fromstring(as_junit(findings, [WEB, WEB._replace(name="db")], []).encode())[0]
    assert [(case.get("name"), case.findtext("failure")) for case in suite.findall("testcase")] == [
        ("web", "OOMKilled: It was killed.\nCrashLooping: It keeps ending. Read its log."),
        ("db", None),
        ("node/worker", "NotMeasured: It did not answer."),
        ("node/?", "NotMeasured: There is no history."),
        ("file", "NotMeasured: It is cut short."),
    ]
