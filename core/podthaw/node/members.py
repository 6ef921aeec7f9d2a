from podthaw.node.roles import is_infra as _is_infra
from podthaw.node.teardown import TaskLister as _TaskLister

is_infra = _is_infra  # MOVED
TaskLister = _TaskLister  # MOVED
