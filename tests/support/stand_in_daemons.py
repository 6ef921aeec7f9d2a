"""Programs that stand in for a kubelet and a runtime. Each writes a dot to its standard output once it is up."""

SOCKET = "run/containerd/containerd.sock"
# Both log all the time, so both block once nobody reads their log, as the real ones do.
KUBELET = """
import os, sys, time
open("/proc/self/comm", "w").write(sys.argv[1])
while True:
    os.write(1, b".")
    time.sleep(float(sys.argv[2]))
"""
RUNTIME = """
import asyncio, os, sys
from podthaw.node import cri
from tests.support.grpc_server import start
open("/proc/self/comm", "w").write(sys.argv[1])
def answer(request):
    os.write(1, b".")
    return cri.Empty()
async def main():
    await start(sys.argv[2], {f"/{sys.argv[3]}/ListContainers": (cri.Empty, answer)})
    os.write(1, b".")
    await asyncio.Event().wait()
asyncio.run(main())
"""
