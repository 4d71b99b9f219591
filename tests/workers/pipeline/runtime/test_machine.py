import os
import subprocess
import sys

import pytest

from onnxkiln_workers.pipeline.runtime import machine

pytestmark = pytest.mark.usefixtures("every_core")

V1 = "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n0::/\n"


def fake_root(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "max 100000\n"}, None),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/pod/job\n", {"pod/cpu.max": "3 1", "pod/job/cpu.max": "8 1"}, 3),
        (V1, v1("cpu,cpuacct", 200000), 2),
        (V1, v1("cpu/docker/abc", 400000) | v1("cpu", -1), 4),
        (V1, v1("cpu", -1), None),
        ("", {}, None),
    ],
)
def test_the_quota_is_the_tightest_cgroups(tmp_path, membership, files, cores):
    assert machine.cpu_quota(fake_root(tmp_path, membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "file"), [("0::/\n", "memory.max"), (V1, "memory/memory.limit_in_bytes")]
)
def test_memory_is_the_containers(tmp_path, membership, file):
    assert machine.memory_limit(fake_root(tmp_path, membership, {file: "1000000\n"})) == 1_000_000


def test_a_container_limited_to_2_of_64_cores_gets_2_threads(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(machine, "cpu_quota", lambda: 2)
    assert machine.cpu_limit() == machine.describe_machine().cores == 2


@pytest.mark.parametrize(("limit", "threads"), [("3", 3), ("99", 8), ("0", 8), ("-1", 8), ("a", 8)])
def test_openmps_limit_lowers_the_threads_and_never_raises_them(monkeypatch, limit, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(machine, "cpu_quota", lambda: 8)
    monkeypatch.setenv("OMP_THREAD_LIMIT", limit)
    assert machine.cpu_limit() == threads


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity on this system")
def test_torch_and_onnxruntime_follow_the_affinity(plain_export):
    script = f"""
import os, pathlib, torch
from onnxkiln_workers.pipeline.runtime import sessions
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import onnxkiln_workers.exporters.optimum.producer
session = sessions.open_session(pathlib.Path({str(plain_export("bert")[1])!r}, "model.onnx"))
print(torch.get_num_threads(), session.get_session_options().intra_op_num_threads)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["1", "1"]
