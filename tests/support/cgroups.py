"""A cgroup tree and per-node meminfo in plain files, laid out as the kernel does."""

import os
import shutil

from numapin.host.cgroups import cgroup_directory

PAGE = os.sysconf("SC_PAGE_SIZE")
_V1_MOUNTS = {"cpu": "cpu,cpuacct", "cpuacct": "cpu,cpuacct", "cpuset": "cpuset", "memory": "memory"}


class CgroupTree:
    def __init__(self, host_root, version=2):
        self.root = host_root / "sys/fs/cgroup"
        self.version = version
        self.root.mkdir(parents=True, exist_ok=True)
        if version == 2:
            (self.root / "cgroup.controllers").write_text("cpuset cpu io memory\n")

    def file(self, path, name):
        mount = self.root if self.version == 2 else self.root / _V1_MOUNTS[name.partition(".")[0]]
        return mount / cgroup_directory(path) / name

    def write(self, path, name, text):
        file = self.file(path, name)
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name("draft")  # the kernel never shows a half-written file
        draft.write_text(f"{text}\n")
        draft.replace(file)

    def set_cpuset(self, path, cpus, mems):
        self.write(path, "cpuset.cpus", cpus)
        self.write(path, "cpuset.mems", mems)

    def set_cpu_seconds(self, path, seconds):
        if self.version == 2:
            self.write(
                path, "cpu.stat", f"usage_usec {round(seconds * 1e6)}\nuser_usec 7\ncore_sched.force_idle_usec 0"
            )
        else:
            self.write(path, "cpuacct.usage", round(seconds * 1e9))

    def set_memory(self, path, by_node):
        unit = 1 if self.version == 2 else PAGE
        listed = " ".join(f"N{node}={amount // unit}" for node, amount in by_node.items())
        total = sum(by_node.values()) // unit
        if self.version == 2:
            lines = [f"anon {listed}", "file N0=999999", "file_mapped N0=0", "anon_thp N0=5", "inactive_anon N0=5"]
        else:
            lines = ["total=9 N0=9", "file=9 N0=9", f"anon={total} {listed}", f"hierarchical_anon={total} {listed}"]
        self.write(path, "memory.numa_stat", "\n".join(lines))

    def set_quota(self, path, quota):
        if self.version == 2:
            self.write(path, "cpu.max", f"{'max' if quota < 0 else quota} 100000")
        else:
            self.write(path, "cpu.cfs_quota_us", quota)

    def quota_text(self, path):
        return self.file(path, "cpu.max" if self.version == 2 else "cpu.cfs_quota_us").read_text().strip()

    def remove(self, path):
        for directory in {self.file(path, f"{controller}.any").parent for controller in _V1_MOUNTS}:
            shutil.rmtree(directory, ignore_errors=True)


def write_meminfo(host_root, node, total, free, page_cache=0):
    figures = {"MemTotal": total, "MemFree": free, "Active(file)": page_cache // 2, "Inactive(file)": page_cache // 2}
    lines = [f"Node {node} {name}: {amount // 1024:14} kB" for name, amount in figures.items()]
    file = host_root / f"sys/devices/system/node/node{node}/meminfo"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join([*lines, f"Node {node} HugePages_Total:     0\n"]))
