"""The stand-in that a visit imports as psutil."""

import os
import re

import psutil

from podthaw_cli.visit import payload, psutil_stand_in


def test_it_measures_a_filesystem_as_psutil_does(monkeypatch):
    frozen = os.statvfs("/")  # other tests are writing to it
    monkeypatch.setattr(os, "statvfs", lambda _: frozen)
    ours, theirs = psutil_stand_in.disk_usage("/"), psutil.disk_usage("/")
    assert (ours.total, ours.used) == (theirs.total, theirs.used) and ours.total > ours.used > 0


def test_it_goes_along_and_has_all_that_the_payload_calls():
    files = payload.module_files()
    assert files["psutil"].samefile(psutil_stand_in.__file__)
    called = {name for path in files.values() for name in re.findall(r"\bpsutil\.(\w+)", path.read_text())}
    assert called and called <= vars(psutil_stand_in).keys()
