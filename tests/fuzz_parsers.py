"""Coverage-guided fuzzing, outside CI: `pip install atheris`, then `python -m tests.fuzz_parsers -max_total_time=120`."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["podthaw"]):
    from tests.support.parsers import PARSERS, check_parsers

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, (_, example, _) in enumerate(PARSERS):
            Path(corpus, str(number)).write_bytes(example)
        atheris.Setup([*sys.argv, corpus], check_parsers)
        atheris.Fuzz()
