import gzip
import io
import json
import os
import tarfile
from http import HTTPMethod
from itertools import chain, repeat

import ijson
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from podthaw.json_input import JsonError, JsonStream
from podthaw_cli.render.output import as_yaml
from tests.support.in_process import in_process


@pytest.fixture
def busy(scene):
    for index, node, pod, app in scene.samples():
        pod.set_cpu(index)
        app.set_pids(7)
        node.process(7, user=index)
        node.set_mounts(("/mnt", "cifs", "//server/share"))
    scene.save(
        "pods.json",
        scene.pod(
            annotations={"last-applied": "hunter2"},
            container={"lifecycle": {"preStop": {"exec": {"command": ["hunter2"]}}}},
        ),
    )
    scene.save("events.json", {"reason": "FailedPreStopHook", "message": "unmount --password hunter2"})
    return scene


def top(path, **options):
    return in_process("top", "--from", path, "-o", "json", **options)


def archive_of(path, *members):
    with tarfile.open(path, "w:gz") as archive:
        for name, attributes in members:
            member = tarfile.TarInfo(name)
            for key, value in attributes.items():
                setattr(member, key, value)
            archive.addfile(member, io.BytesIO())
    return path


@pytest.mark.parametrize("inside", [".", "some-folder"])
def test_an_archive_reads_like_its_folder(busy, tmp_path, inside):
    with tarfile.open(tmp_path / "r.tar.gz", "w:gz") as archive:
        archive.add(busy.folder, inside)
    assert top(tmp_path / "r.tar.gz").out == top(busy.folder).out


@pytest.mark.parametrize("name", ["copy", "copy.tar.gz"])
def test_a_capture_holds_no_secret_reads_the_same_and_overwrites_nothing(busy, tmp_path, name):
    path = tmp_path / name
    in_process("capture", path, "--from", busy.folder)
    assert top(path).out == top(busy.folder).out
    content = (
        gzip.decompress(path.read_bytes())
        if path.is_file()
        else b"".join(p.read_bytes() for p in path.rglob("*") if p.is_file())
    )
    assert b"//server/share" in content and b"hunter2" not in content
    assert "already exists" in in_process("capture", path, "--root", busy.folder / "0", status=2).err


def test_a_capture_of_a_root(busy, tmp_path):
    in_process("capture", tmp_path / "new", "--root", busy.folder / "0", "--interval=0.1")
    assert (tmp_path / "new/1/proc/7/stat").exists() and not list((tmp_path / "new").rglob("cmdline"))
    assert json.loads(top(tmp_path / "new").out)["items"][0]["metadata"]["name"] == busy.uid


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("dump", [lambda value: json.dumps(value, indent=1), yaml.safe_dump])
@pytest.mark.parametrize("as_list", [True, False])
def test_pods_json_as_people_save_it(busy, encoding, dump, as_list):
    document = {"kind": "List", "items": [{"kind": "Service"}, busy.pod()]} if as_list else busy.pod()
    (busy.folder / "pods.json").write_bytes(dump(document).replace("\n", "\r\n").encode(encoding))
    assert busy.items("top")[0]["metadata"] == {"name": "db-0", "namespace": "shop"}


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("pods.json", '{"items": [', "pods.json is not valid"),
        ("pods.json", "", "holds no Pod"),
        ("pods.json", "NAME READY\ndb-0 1/1", "holds no Pod"),
        ("pods.json", "[" * 100000, "pods.json is not valid"),
        ("pods.json", "a: &a [1]\nb: *a", "aliases"),
        ("pods.json", '{"metadata": {"name": "a"}}', "uid"),
        ("pods.json", '{"metadata": {"name": "a", "uid": "u", "deletionTimestamp": "soon"}}', "deletionTimestamp"),
        ("pods.json", "a: " + "[" * 20000, "nest"),
        ("pods.json", "[" + "{}," * 1000 + "{}]", "metadata"),
        ("events.json", "[" + "0," * 600_000 + "0]", "too many objects"),
        ("events.json", '{"a": "' + "x" * (9 << 20) + '"}', "over 8 MiB"),
        ("events.json", "a:\n" + "- b\n" * 600_000, "too many values"),
        ("node.json", "a: b: c", "line 1"),
        ("version", "2\n", "version '2'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named(busy, name, content, words):
    (busy.folder / name).write_text(content)
    assert words in top(busy.folder, status=2).err


def test_links_and_pipes_are_never_opened(busy, tmp_path):
    (tmp_path / "secret").write_text("7 (secret) S 1" + " 0" * 40)
    for index in "01":
        (busy.folder / index / "proc/7/stat").unlink()
        (busy.folder / index / "proc/7/stat").symlink_to(tmp_path / "secret")
    os.mkfifo(busy.folder / "node.json")
    (busy.folder / "2").symlink_to("/")
    with tarfile.open(tmp_path / "r.tar.gz", "w:gz") as archive:
        archive.add(busy.folder, ".")
    assert "secret" not in top(busy.folder).out + top(tmp_path / "r.tar.gz").out


@pytest.mark.parametrize(
    "member", [("../x", {}), ("/etc/x", {}), ("0/proc/x", {"type": tarfile.LNKTYPE, "linkname": "../x"})]
)
def test_a_path_that_escapes_is_refused(tmp_path, member):
    assert "outside" in top(archive_of(tmp_path / "r.tar.gz", member), status=2).err


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_a_huge_member_is_refused_from_its_header(tmp_path, kind):
    member = tarfile.TarInfo("0/proc/stat")
    member.type, member.size = kind, 4 << 30
    (tmp_path / "r.tar.gz").write_bytes(gzip.compress(member.tobuf() + bytes(4096)))
    assert "too large" in top(tmp_path / "r.tar.gz", status=2).err


def test_a_huge_folder_and_things_that_are_no_recording(busy, tmp_path):
    (tmp_path / "text").write_text("hello")
    in_process("capture", tmp_path / "whole.tar.gz", "--from", busy.folder)
    (tmp_path / "cut.tar.gz").write_bytes((tmp_path / "whole.tar.gz").read_bytes()[:-200])
    os.truncate(busy.folder / "0/proc/stat", 1 << 30)
    cases = {
        "recording": "too large",
        "text": ".tar.gz",
        "cut.tar.gz": ".tar.gz",
        "missing": "No such file",
        "recording/1/proc/7": "not a recording",
    }
    for name, words in cases.items():
        assert words in top(tmp_path / name, status=2).err


def test_a_small_archive_of_very_deep_folders_is_refused(tmp_path):
    members = [(f"0/proc/{number}/{'a/' * 2000}x", {}) for number in range(100)]
    assert "too many or too deep" in top(archive_of(tmp_path / "r.tar.gz", *members), status=2).err


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**12), 10**12) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


def read_in_pieces(data, size):
    """The items and the other fields of the one object in the data."""
    documents = JsonStream(data[at : at + size] for at in range(0, len(data), size)).documents()
    [(items, fields)] = [(list(items), fields) for fields, items in documents]
    return items, fields


@given(st.lists(JSON), JSON, st.integers(1, 40), st.sampled_from([None, 2]), st.booleans())
def test_a_list_reads_the_same_however_it_arrives_in_pieces(items, metadata, size, indent, ascii_only):
    document = {"items": items, "metadata": [metadata], "n": -1.5e10}
    data = json.dumps(document, indent=indent, ensure_ascii=ascii_only).encode()
    assert read_in_pieces(data, size) == (items, document | {"items": []})
    with pytest.raises(JsonError):
        read_in_pieces(data[:-size], len(data))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("0.1", 0.1),
        ("18446744073709552000", 18446744073709552000),
        ('"' + "7" * 5000 + '"', "7" * 5000),
        (r'"\ud800\u0041 \uDFFF \ud83d\ude00 \\ud800 \\\ud800"', "\ufffdA \ufffd 😀 \\ud800 \\\ufffd"),
    ],
    ids=["fraction", "over 64 bits", "digits in a string", "surrogates"],
)
def test_values_that_ijson_would_read_differently(text, value):
    for size in (*range(1, 14), 10_000):
        [[read], _] = read_in_pieces(f'{{"items": [{text}]}}'.encode(), size)
        assert read == value and type(read) is type(value)


@pytest.mark.parametrize("text", ["[" + "9" * 5000 + "]", "[1e" + "9" * 30 + "]", "[NaN]", '[] "open', "[] 1"], ids=len)
@pytest.mark.parametrize("size", [7, 10_000])
def test_what_ijson_would_crash_on_or_overlook_is_refused(text, size):
    with pytest.raises(JsonError):
        read_in_pieces(text.encode(), size)


@pytest.mark.parametrize("filler", [b"x", b"a", b" "])
def test_an_endless_string_is_refused(filler):
    with pytest.raises(JsonError, match="over 8 MiB"):
        for _, items in JsonStream(chain([b'["'], repeat(filler * (1 << 20)))).documents():
            list(items)


def test_the_limit_is_on_each_item_and_empty_lines_do_not_count():
    item = "x" * (3 << 20)
    data = json.dumps({"items": [item] * 4}).encode() + b"\n" * (10 << 20)
    assert read_in_pieces(data, 1 << 19)[0] == [item] * 4


def test_ijson_has_its_c_backend():
    assert ijson.backend == "yajl2_c"


@given(
    st.dictionaries(
        st.text(), JSON | st.sampled_from(["no", "1", "1e3", "null", "2026-01-05T10:00:00Z", "", "~", "a: b"])
    )
)
def test_yaml_output_reads_back_the_same(document):
    assert yaml.safe_load(as_yaml(document)) == document


@given(st.lists(JSON), JSON)
def test_yaml_output_by_the_item_is_the_same_as_in_one_piece(items, other):
    document = json.loads(json.dumps({"before": other, "items": items, "after": "many words " * 20}))
    assert as_yaml(document) == yaml.dump(document, Dumper=yaml.CSafeDumper, sort_keys=False)


def test_yaml_output_has_no_aliases_or_tags():
    shared = (HTTPMethod.GET,)
    assert as_yaml({"items": [{"a": shared, "b": shared}]}) == "items:\n- a:\n  - GET\n  b:\n  - GET\n"
