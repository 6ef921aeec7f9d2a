import subprocess
from pathlib import Path


def build_workloads(folder, name="workloads"):
    binary, source = Path(folder, name), Path(__file__).with_name(f"{name}.c")
    subprocess.run(["cc", "-O1", "-fno-omit-frame-pointer", "-static", "-pthread", "-o", binary, source], check=True)
    return binary
