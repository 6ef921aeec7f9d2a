"""`why -o markdown`, as a real Markdown parser reads it."""

import json
import random
import time

import pytest

from podthaw.api.evidence import Quote
from podthaw.bundle.model import Bundle, Subject
from podthaw.explain.finding import Change, Finding
from podthaw.explain.past.entry import Entry, EntryType
from podthaw.explain.past.focus import Focus
from podthaw.explain.past.timeline import Past
from podthaw.reading import Unread
from podthaw.text import printable
from podthaw_cli.render.explanation import Explanation
from podthaw_cli.render.markdown import prose
from podthaw_cli.render.ticket import print_ticket
from tests.support.dump import NOW
from tests.support.in_process import in_process
from tests.support.kube import TOP
from tests.support.markdown import parsed

RECORDINGS = TOP / "tests/recordings"
PIECES = [
    *("[x](http://a.example)", "![x](//a.example/i.png)", "<img src=x>", "<!--", "</table>", "<http://a.example>"),
    *("@team", "#12", "org/repo#1", "GH-3", "OPS-7", "!5", "~bug", "%v1", "$x$", "&amp;", "&#64;team", ":smile:", "[^1]"),
    *("www.a.example", "a.example", "me@a.example", "0123456789abcdef" * 2 + "01234567", "[x]: y", "- [ ]", "1.", "2)"),
    *("`", "``", "```", "````", "~~~", "|", "\\|", "\\", "*", "**", "_", "~~", "#", ">", "-", "---", "===", "+", "(", ")"),
    *(" ", " ", " ", "    ", "\n", "\n\n", "\r", "\t", "\u2028", "\u202e", "\x1b[2J", "\0", "pod", "-n", ".", ":", '"', "é"),
]  # fmt: skip


def page_with(text, capsys, findings=1, quotes=1):
    subject = Subject("Deployment", text, "shop")
    fields = {"quotes": [Quote("log", text)] * quotes, "change": Change(2, None, [text + "x"])}
    found = [Finding(subject, "Crashing", text, text, affects=(subject,), **fields)] * findings
    entries = [Entry(NOW - number, EntryType.ENDING, subject, text) for number in range(findings)]
    past = Past(Focus(), NOW - 60, [], [])
    explanation = Explanation(Bundle(NOW), found, [], [], [Unread(text, text)], past=past, timeline=entries)
    print_ticket(explanation, None, f"podthaw why {text}", "", NOW, [f"{text} x"])
    return capsys.readouterr().out


def test_no_text_from_a_pod_changes_the_form_of_the_page(capsys):
    harmless = parsed(page_with("x", capsys))
    chance = random.Random(7)
    for _ in range(600):
        text = "".join(chance.choices(PIECES, k=chance.randint(1, 8)))
        page = parsed(page_with(text, capsys))
        assert (page.blocks, page.strong) == (harmless.blocks, harmless.strong), text
        alone = parsed(prose(text))
        assert alone.blocks in ([], ["paragraph_open", "paragraph_close"]), text
        assert "".join(alone.text.replace("`", "").split()) == "".join(printable(text).replace("`", "").split())


def test_a_page_fits_a_comment_and_says_what_it_left_out(capsys):
    markdown = page_with("<a> " * 5000, capsys, findings=300, quotes=100)
    assert len(markdown) < 32_767 and markdown.count("Left out") >= 3
    assert "Not checked" in parsed(markdown).text


@pytest.mark.parametrize(
    "name", ["probe-port", "bad-revision", "volume-too-small", "kubelet-down", "job-lacks-a-setting"]
)
def test_it_holds_the_finding_with_its_quotes_and_a_timeline_without_since(name):
    question = "why", "-n", f"why-{name}", "--from", RECORDINGS / f"why/{name}.tar.gz"
    [finding] = json.loads(in_process(*question, "-o", "json").out)["findings"]
    result = in_process(*question, "-o", "markdown")
    page = parsed(result.out)
    assert finding["cause"] in page.text and finding["nextStep"].replace("`", "") in page.text and not result.err
    assert all(any(quote["text"][:200] in block for block in page.code) for quote in finding["quotes"])
    assert page.code[0] == f"podthaw why -n why-{name} --from {name}.tar.gz" and "table_open" in page.blocks


def test_a_stuck_pod_has_its_verdict_its_stack_and_the_whole_command():
    page = parsed(in_process("why", "fuse", "--from", RECORDINGS / "fuse-v2.tar.gz", "-o", "markdown").out)
    assert "Force delete: Unsafe" in page.text and "echo 1 > /sys/fs/fuse/connections/115/abort" in page.code
    assert any("request_wait_answer < fuse_simple_request" in block for block in page.code)


def test_an_all_clear_says_what_was_not_checked_and_every_time_is_in_utc(monkeypatch):
    question = "why", "-n", "why-healthy", "--since=1h", "--from", RECORDINGS / "why/healthy.tar.gz", "-o", "markdown"
    in_utc = in_process(*question).out
    assert "Nothing wrong was found" in in_utc and "Not checked" in in_utc and "Timeline since" in in_utc
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        in_tokyo = in_process(*question).out
    time.tzset()
    assert in_tokyo == in_utc


def test_it_does_not_go_with_watch():
    assert "leave out --watch" in in_process("why", "--local", "-w", "-o", "markdown", status=2).err


def test_a_long_step_never_ends_in_half_a_command():
    step = f"Run `kubectl get pods`. {'word ' * 285}Then `kubectl delete pod {'x' * 100} -n shop --dry-run=server`."
    assert "`kubectl get pods`" in prose(step) and "delete" not in prose(step) and prose(step).endswith("…")
