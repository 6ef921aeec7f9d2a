import subprocess
from pathlib import Path


def build_workloads(folder):
    binary, source = Path(folder, "workloads"), Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O1", "-fno-omit-frame-pointer", "-static", "-pthread", "-o", binary, source], check=True)
    return binary
