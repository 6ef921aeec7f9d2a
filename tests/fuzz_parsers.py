"""Coverage-guided fuzzing, outside CI: `pip install atheris`, then `python -m tests.fuzz_parsers [TARGET] [-OPTION...]`.

With no target, each runs in turn for 100 s, which makes 10 minutes. The options are libFuzzer's, such as
-max_total_time=30. An input that fails is saved as crash-*; give a target and that file to run it again.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["podthaw", "podthaw_cli", "podthaw_sidecar"]):
    from tests.support.fuzzing import TARGETS

DEFAULTS = ["-max_total_time=100", "-timeout=20", "-print_final_stats=1"]


def fuzz(target, options):
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(target.seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        has_inputs = any(not option.startswith("-") for option in options)
        atheris.Setup([sys.argv[0], *DEFAULTS, *options, *([] if has_inputs else [corpus])], target.check)
        atheris.Fuzz()


def fuzz_each(options):
    """Each in a process of its own, since libFuzzer ends the process."""
    failed = [name for name in TARGETS if subprocess.call([sys.executable, "-m", __spec__.name, name, *options])]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        fuzz_each(sys.argv[1:])
    elif sys.argv[1] in TARGETS:
        fuzz(TARGETS[sys.argv[1]], sys.argv[2:])
    else:
        sys.exit(f"no target {sys.argv[1]}; choose from {', '.join(TARGETS)}")
