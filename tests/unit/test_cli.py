import asyncio
import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import yaml
from textual.widgets import DataTable

from podthaw.api.inspection import Stack
from podthaw.api.record import Identity, parse_time
from podthaw.api.usage import PodUsage, UsageSpec, UsageStatus
from podthaw_cli.commands.live import live_view
from podthaw_cli.render.profiles import draw_flame_graph
from podthaw_cli.render.tables import freshness
from podthaw_cli.scope import Scope
from tests.support.control_plane import free_port
from tests.support.in_process import in_process
from tests.support.kube import BIN, TOP

WEB = "99999999-1111-4222-8333-444455556666"


@pytest.fixture
def shop(scene):
    for index, node, pod, app in scene.samples(3):
        pod.set_cpu(9 * index)
        pod.set_memory(1 << 20)
        app.set_pids(7, 8)
        node.process(7, "[bold]sh")
        node.process(8, "java", ppid=7, user=9 * index, threads=2)
        node.process(8, "java", tid=8)
        node.process(8, "queue", tid=9, user=9 * index)
        web = node.pod(WEB)
        web.set_cpu(index)
        web.set_memory(64 << 20, oom_kills=1)
    owner = {"kind": "ReplicaSet", "name": "web-5d4", "controller": True}
    scene.save(
        "pods.json",
        scene.pod(labels={"tier": "db"}),
        scene.pod(name="web", uid=WEB, labels={"pod-template-hash": "5d4"}, ownerReferences=[owner]),
    )
    return scene


def column(shop, *arguments, index=0):
    return [line.split()[index] for line in in_process("top", "--from", shop.folder, *arguments).out.splitlines()[1:]]


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ([], ["db-0", "web"]),
        (["--sort-by=memory"], ["web", "db-0"]),
        (["-l", "tier=db"], ["db-0"]),
        (["-l", "tier notin (db, x),pod-template-hash"], ["web"]),
        (["-l", "!tier"], ["web"]),
        (["-n", "other"], []),
        (["--node", "node1", "web"], ["web"]),
        (["--group-by=workload"], ["shop/Pod/db-0", "shop/Deployment/web"]),
    ],
)
def test_selection_and_order(shop, arguments, names):
    assert column(shop, *arguments) == names


def test_views(shop):
    assert column(shop, "--group-by=node", index=2) == ["1000m"]
    assert column(shop, "--threads", index=-1)[0] == "queue"
    assert "└ java" in in_process("top", "--from", shop.folder, "--processes", "-o", "wide").out
    assert yaml.safe_load(in_process("top", "--from", shop.folder, "-o", "yaml").out)["items"] == shop.items("top")
    assert in_process("-n", "other", "top", "--from", shop.folder).out == ""


def test_stale_data_is_marked_with_its_age():
    usage = PodUsage(Identity("a"), UsageSpec("u"), UsageStatus("2026-01-05T10:00:00Z", "2026-01-05T10:06:00Z"))
    assert [freshness(usage.status, parse_time(f"2026-01-05T10:{minute}:00Z")) for minute in ("05", "20")] == [
        "5m",
        "stale 20m",
    ]


def test_check(shop):
    found = json.loads(
        in_process("check", "--from", shop.folder, "--max-cpu=500m", "--max-memory=32Mi", "-o", "json", status=1).out
    )
    assert [(item["pod"], item["problem"]) for item in found["items"]] == [
        ("web", "OOMKilled"),
        ("db-0", "OverCPUBudget"),
        ("web", "OverMemoryBudget"),
    ]
    assert "1 pod in the recording: 0 problems" in in_process("check", "--from", shop.folder, "-l", "tier=db").out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["top", "--local"], "not both"),
        (["top", "nobody"], "no pod nobody"),
        (["why", "nobody"], "no pod nobody"),
        (["top", "-l", "a=(b"], "selector"),
        (["top", "-o", "xml"], "xml"),
        (["check", "--max-cpu=lots"], "--max-cpu"),
        (["live"], "terminal"),
    ],
)
def test_bad_input_gets_one_line(shop, arguments, words):
    assert words in in_process(*arguments, "--from", shop.folder, status=2).err


def test_a_missing_kubeconfig_and_an_unreachable_cluster_get_one_line(tmp_path):
    path = tmp_path / "config"
    assert "cannot use the kubeconfig" in in_process("top", "--kubeconfig", path, status=2).err
    cluster = {"name": "c", "cluster": {"server": f"https://127.0.0.1:{free_port()}"}}
    path.write_text(
        json.dumps(
            {"clusters": [cluster], "contexts": [{"name": "c", "context": {"cluster": "c"}}], "current-context": "c"}
        )
    )
    assert "cannot reach the cluster" in in_process("why", "--kubeconfig", path, status=2).err
    assert "nowhere" in in_process("why", "--kubeconfig", path, "--context=nowhere", status=2).err


@pytest.mark.parametrize("command", [["top"], ["check", "-l", "tier=db"], ["capture", "-"]], ids=lambda words: words[0])
def test_a_closed_pipe_ends_it_silently_and_a_full_disk_in_one_line(shop, command):
    def write_to(output):
        result = subprocess.run(
            [BIN / "podthaw", *command, "--from", shop.folder], stdout=output, stderr=subprocess.PIPE
        )
        os.close(output)
        return result.returncode, result.stderr.decode()

    read, write = os.pipe()
    os.close(read)
    assert write_to(write) == (141, "")
    assert write_to(os.open("/dev/full", os.O_WRONLY)) == (
        2,
        "podthaw: cannot write the output: No space left on device\n",
    )


def test_help_imports_nothing_heavy_and_kubectl_can_complete():
    script = "import sys, podthaw_cli.main; print({'kubernetes', 'textual', 'yaml', 'msgspec'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
    assert subprocess.check_output([BIN / "kubectl_complete-podthaw", "top", "--sort-by", "m"], text=True).split() == [
        "memory",
        ":4",
    ]
    assert "complete" in in_process("completion", "zsh").out


def test_names_stay_text_in_a_flame_graph():
    svg = ElementTree.fromstring(
        draw_flame_graph([Stack(["<script>\x00", "read_[k]"], 3), Stack(["other"], 1)], "<b>&")
    )
    assert {element.tag.partition("}")[2] for element in svg.iter()} == {"svg", "g", "rect", "text", "title"}
    assert r"<script>\x00: 3 samples, 75.0%" in list(svg.itertext())


def test_the_live_view_plays_a_recording_down_to_the_thread(shop):
    async def browse():
        app = live_view(Scope(recording=shop.folder))
        async with app.run_test(size=(80, 24)) as pilot:
            table, firsts = app.query_one(DataTable), []
            for keys in (["space"], ["enter"], ["enter"], ["down", "enter"], ["escape", "escape"]):
                await pilot.press(*keys)
                firsts.append(table.get_row_at(0)[0].plain)
            await pilot.press("right")
            for _ in range(100):
                await pilot.pause(0.1)
                if table.get_row_at(0)[2].plain.strip() == "██":
                    return firsts
        return None

    assert asyncio.run(browse()) == ["node1", "shop/db-0", "[bold]sh", "queue", "shop/db-0"]


def first_cells(app, *keys):
    async def browse():
        async with app.run_test(size=(120, 40)) as pilot:
            await pilot.press(*keys)
            table = app.query_one(DataTable)
            return [[cell.plain.strip() for cell in table.get_row_at(row)] for row in range(table.row_count)]

    return asyncio.run(browse())


def test_the_live_view_shows_a_nodes_services_and_the_kernel_below_its_pods():
    rows = first_cells(live_view(Scope(recording=TOP / "tests/recordings/host-process-v2.tar.gz")), "space", "enter")
    assert all(any(name in row[0] for row in rows) for name in ("bystander", "podthaw-test-burner.service", "kernel"))


def test_the_live_view_goes_back_in_time():
    scope = Scope(recording=TOP / "tests/released/history-1.tar.gz")
    [during], [before] = (first_cells(live_view(scope, at), "enter") for at in ("38s", "60s"))
    assert during[0] == "shop/web" and "330m" in during and "30m" in before
