import subprocess
from pathlib import Path


def build_probe_faults(folder):
    binary, source = Path(folder, "probe_faults"), Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O1", "-static", "-pthread", "-o", binary, source], check=True)
    return binary
