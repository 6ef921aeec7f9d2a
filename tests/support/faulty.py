"""Runs the real operator or sidecar with the faults that the JSON in FAULTS names."""

import gc
import importlib
import json
import logging
import os
import sys
import time
from datetime import timedelta

from kubernetes.config import incluster_config

from podthaw import memory
from podthaw.kube import client, watch
from podthaw.node import teardown
from podthaw.usage.samples import LoadSample
from podthaw_sidecar.actions.pod_tasks import PodKiller
from podthaw_sidecar.node_health import runner
from podthaw_sidecar.sampler.loop import Sampler
from tests.support import scripted_checks as scripted

CRASHED = 86


def crash_after(owner, method, when=lambda *_: True):
    original = getattr(owner, method)

    def crashing(*arguments):
        result = original(*arguments)
        if when(*arguments):
            os._exit(CRASHED)
        return result

    setattr(owner, method, crashing)


def inject(
    skew=0,
    after_write=None,
    after_step=None,
    short_watches=False,
    account=None,
    broken_sampler=False,
    calm=False,
    tell_collections=False,
    scripted_checks=False,
):
    real_time = time.time
    time.time = lambda: real_time() + skew
    if after_write:  # the first write whose method, path and body hold all of these words
        crash_after(
            client.Client,
            "_send",
            lambda _, method, path, query, body, *rest: (
                method != "GET" and all(w in f"{method} {path} {json.dumps(body)}" for w in after_write)
            ),
        )
    if after_step:
        crash_after(PodKiller, after_step)
    if broken_sampler:
        Sampler._sample_cgroups = lambda *_: 1 / 0
        logging.getLogger(Sampler.__module__).disabled = True
    if calm:  # the machine's own load is that of the other tests, and on an overloaded node nothing is killed
        teardown.read_load = lambda tree: LoadSample(4, 1, 0, 0, 0, 80, 0)
        runner.CHECKS[:] = [check for check in runner.CHECKS if check.name != "crowding"]
    if tell_collections:
        memory.COLLECTION_SECONDS = 0.2
        gc.callbacks.append(lambda phase, info: os.write(2, f"{phase} of generation {info['generation']}\n".encode()))
    if scripted_checks:
        runner.CHECKS[:] = scripted.CHECKS
        runner.READERS.update(scripted.READERS)
        runner._LATE_SECONDS = 3
    if short_watches:
        watch.WATCH_SECONDS, client._WATCH_SLACK_SECONDS = (3, 4), 2
    if account:  # a folder that stands for the mounted service account
        incluster_config.SERVICE_TOKEN_FILENAME, incluster_config.SERVICE_CERT_FILENAME = (
            f"{account}/token",
            f"{account}/ca.crt",
        )
        original = incluster_config.InClusterConfigLoader.__init__

        def impatient(self, *arguments, **options):
            original(self, *arguments, **options)
            self._token_refresh_period = timedelta(seconds=2)

        incluster_config.InClusterConfigLoader.__init__ = impatient


if __name__ == "__main__":
    inject(**json.loads(os.environ["FAULTS"]))
    importlib.import_module(f"podthaw_{sys.argv.pop(1)}.main").main()
