"""A copy of the source, to which the recipes of docs/architecture.md are applied."""

import os
import re
import shutil

from tests.support.kube import TOP

FOLDERS = ("core", "sidecar", "operator", "cli")


class SourceCopy:
    def __init__(self, folder):
        self.folder = folder
        for name in FOLDERS:
            shutil.copytree(TOP / name, folder / name)
        self.path = {"PYTHONPATH": ":".join(str(folder / name) for name in FOLDERS)}
        self.environment = os.environ | self.path

    def follow(self, what):
        """Each block begins `# PATH` for a new file, or `# PATH, before: LINE` for lines that go into one."""
        page = (TOP / "docs/architecture.md").read_text()
        files, section = re.search(
            rf"(?s)\n## Adding an? {what}\n\nIt takes (\w+) files(.*?)(?:\n## |\Z)", page
        ).groups()
        blocks = re.findall(r"(?ms)^# (\S+\.py)(?:, before: ([^\n]*))?\n(.*?)(?=^# \S+\.py|^```)", section)
        assert len({path for path, _, _ in blocks}) == {"two": 2, "three": 3}[files]
        for path, anchor, code in blocks:
            file = self.folder / path
            if anchor:
                text = file.read_text()
                start = text.rindex("\n", 0, re.search(re.escape(anchor).replace(r"\(", r"\(\s*"), text).start()) + 1
                code = f"{text[:start]}{code.rstrip()}\n{text[start:]}"
            file.write_text(code)
