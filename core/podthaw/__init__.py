"""What the sidecar, the operator and the command line share."""

import sys

from podthaw.moved import Finder

sys.meta_path.insert(0, Finder())
