from hypothesis import given
from hypothesis import strategies as st

from podthaw.node import parse
from tests.support.fake_node import FakeNode
from tests.support.parsers import PARSERS, check_parsers


@given(st.binary(max_size=200))
def test_noise_raises_nothing(data):
    check_parsers(data)


@given(
    st.sampled_from([example for _, example, _ in PARSERS]),
    st.integers(0, 400),
    st.integers(0, 20),
    st.binary(max_size=8) | st.just(b"9" * 5000),
)
def test_garbling_raises_nothing(example, start, length, noise):
    start %= len(example)
    check_parsers(example[:start] + noise + example[start + length :])


def test_each_parser_reads_its_example_and_takes_a_vanished_file_for_unknown():
    for parser, example, expected in PARSERS:
        assert parser(example) == expected
        assert parser(None) in (None, (), (None, None))


def test_a_file_that_is_cut_short_never_gives_another_number():
    for parser, example, expected in PARSERS:
        if b" " in example.strip() and isinstance(expected, int) and parser is not parse.cpu_count:
            assert {parser(example[:end]) for end in range(len(example))} <= {None, expected}


@given(st.binary(min_size=1, max_size=15).filter(lambda name: b"\0" not in name), st.integers(0, 10**9))
def test_any_process_name_leaves_the_numbers_intact(tmp_path_factory, name, seconds):
    node = FakeNode(tmp_path_factory.getbasetemp() / "names")
    node.process(7, name, "D", user=seconds)
    stat = parse.stat((node.root / "proc/7/stat").read_bytes(), 4096)
    assert (stat.command, stat.state, stat.user_ticks, stat.rss_bytes) == (
        parse.text(name),
        "D",
        100 * seconds,
        1024000,
    )
    assert parse.status((node.root / "proc/7/status").read_bytes()).state == "D"


def test_a_garbled_file_costs_only_its_own_values(scene):
    for index, node, pod, app in scene.samples():
        for cgroup in (pod, app):
            cgroup.set_cpu(index)
            cgroup.set_memory(4096)
        app.set_pids(7)
        node.process(7, user=index)
    for path in [path for path in scene.folder.rglob("*") if path.is_file() and path.name != "uptime"]:
        original = path.read_bytes()
        for damaged in (b"", b"\xff-1 )( \n", original[: len(original) // 2]):
            path.write_bytes(damaged)
            usage = scene.usage()
            assert path.name.startswith("cpu") or usage["cpu"]["millicores"] == 100
            assert path.name.startswith("memory") or usage["memory"]["workingSetBytes"] == 4096
        path.write_bytes(original)
