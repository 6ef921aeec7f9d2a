"""Copies a stand-in for a kubelet plugin to the node, where a pod runs it on podthaw's image."""

import io
import tarfile
from importlib.util import find_spec
from pathlib import Path

from tests.support.kube import TOP
from tests.support.real_node import FILES

# The gRPC server's, which the image lacks. Only the source goes: multidict does without its C extension.
LIBRARIES = ("grpclib", "h2", "hyperframe", "multidict")


def plugin_archive(name):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz") as tar:
        for path in (f"tests/support/{name}.py", "tests/support/grpc_server.py"):
            tar.add(TOP / path, path)
        for library in LIBRARIES:
            folder = Path(find_spec(library).origin).parent
            for path in folder.rglob("*.py"):
                tar.add(path, path.relative_to(folder.parent))
    return stream.getvalue()


def copy_plugin(node, name):
    node.run("sh", "-ec", f"mkdir -p {FILES}; tar -xzf - -C {FILES}", stdin=plugin_archive(name))
