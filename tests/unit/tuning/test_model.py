"""All that is changed on a host is put back: random episodes with failed writes, kills, reboots and other writers.

The settings are CPU masks that must leave out the exclusive CPUs, as IRQ affinities must. So a target depends on its
original, and changes while it is in force. Each value has a serial number, which tells the model whose it is.
"""

import errno
import itertools
import os
import random
from collections import Counter
from contextlib import suppress

import pytest

from numapin.errors import Refusal, StoreError
from numapin.store.sqlite import SqliteStore
from numapin.tuning.driver import Change, Driver, Setting
from numapin.tuning.reconciler import Tuner
from tests.support.builders import Node

KEYS = "abcd"
STEPS = int(os.environ.get("NUMAPIN_TUNING_STEPS", 400))


class Killed(BaseException):
    pass


def without(value, cpus):
    serial, mask = value.split(":")
    return f"{serial}:{int(mask) & ~cpus}"


class Model(Driver):
    """The host, its driver and the disk."""

    name = "masks"

    def __init__(self, directory, seed):
        self.directory, self.random = directory, random.Random(seed)
        self.serials, self.counts, self.broken = itertools.count(), Counter(), []
        self.host, self.theirs = {}, {}  # `theirs` is the last value that numapin did not write
        self.store, self.faulty = None, False
        self.reboot()

    def settings(self, node, originals):
        exclusive = node.ledger.exclusive
        return {key: Setting(key, lambda value: without(value, exclusive)) for key in KEYS if exclusive}

    def order(self, changes):
        """Shrinks each mask before it grows any, as cpuset partitions need."""
        shrink, grow = [], []
        for key, before, after in changes:
            both = without(before, ~int(after.split(":")[1]))
            shrink.append(Change(key, before, both))
            grow.append(Change(key, both, after))
        return [step for step in shrink + grow if step.before != step.after]

    def read(self, key):
        if self.happens("failed read", 0.03):
            raise OSError(errno.EIO, "Input/output error")
        return self.host.get(key)

    def write(self, key, value):
        self.maybe_die()
        if self.happens("failed write", 0.15):
            raise OSError(errno.ENOSPC, "No space left on device")
        theirs, stored = self.theirs[key], self.store.load_originals().get(self.name, {}).get(key)
        if value.split(":")[0] != theirs.split(":")[0]:
            self.broken.append(f"{value} replaces someone else's {theirs}")
        if value != theirs and not (stored and stored.value == theirs):
            self.broken.append(f"{value} is written before {theirs} is stored")
        if value != theirs and not self.node.snapshots[-1].offering:
            self.broken.append(f"{value} is written in observe mode or after a release")
        self.host[key] = value
        self.counts["restore" if value == theirs else "write"] += 1
        self.maybe_die()

    def explain(self, error):
        return str(error)

    def load_originals(self):
        return self.store.load_originals()

    def save_originals(self, originals):
        self.maybe_die()
        if self.happens("failed save", 0.25):
            raise StoreError("the disk is full")
        self.store.save_originals(originals)
        if self.happens("overtaken", 0.15):
            self.someone_writes()
        self.maybe_die()

    def happens(self, fault, chance):
        happens = self.faulty and self.random.random() < chance
        self.counts[fault] += happens
        return happens

    def maybe_die(self):
        if self.happens("kill", 0.04):
            raise Killed

    def someone_writes(self, key=None):
        key = key or self.random.choice(KEYS)
        self.host[key] = self.theirs[key] = f"{next(self.serials)}:{self.random.getrandbits(16)}"

    def device_goes(self):
        key = self.random.choice(KEYS)
        self.host.pop(key, None)
        self.theirs.pop(key, None)

    def reboot(self):
        """The host comes up with the values that numapin left, so only the boot id shows that they are not its own."""
        self.boot_id, self.node, self.theirs = f"boot-{next(self.serials)}", Node(), dict(self.host)
        for key in KEYS:
            if key not in self.host:
                self.someone_writes(key)
        self.restart()

    def restart(self):
        if self.store:
            self.store.close()
        self.store = SqliteStore(self.directory, self.boot_id)
        self.store.load()
        self.node.restart()
        self.reconciler = Tuner([self], self, self.node.notices.append)

    def pod_comes(self):
        with suppress(Refusal):
            self.node.guaranteed(self.random.randint(1, 4))

    def pod_goes(self):
        if self.node.running:
            self.node.delete(self.random.choice(list(self.node.running.values())))

    def switch_mode(self):
        if not self.node.manager.released:
            self.node.reconfigure(mode=self.random.choice(["enforce", "enforce", "observe"]))

    def release(self):
        config = self.node.store.config
        self.node.manager.release()
        self.node.deliver()
        self.node.store.config = config

    async def step(self):
        weights = {self.pod_comes: 8, self.pod_goes: 8, self.someone_writes: 3, self.restart: 3}
        weights |= {self.device_goes: 1, self.switch_mode: 1, self.release: 1, self.reboot: 0.5}
        self.random.choices(list(weights), list(weights.values()))[0]()
        snapshot, self.faulty = self.node.snapshots[-1], self.random.random() < 0.7
        self.reconciler.publish(snapshot)
        try:
            problems = await self.reconciler.reconcile()
        except Killed:
            self.restart()
        else:
            self.check(snapshot, problems)
        assert not self.broken

    def check(self, snapshot, problems):
        exclusive = snapshot.ledger.exclusive
        assert self.faulty or not problems
        if not exclusive and not problems:
            assert self.host == self.theirs
            assert self.faulty or not any(self.load_originals().values())
        elif snapshot.offering and not self.faulty:
            assert self.host == {key: without(value, exclusive) for key, value in self.theirs.items()}


@pytest.mark.parametrize("seed", range(4))
async def test_all_that_is_changed_is_put_back(tmp_path, seed):
    model = Model(tmp_path, seed)
    for _ in range(STEPS):
        await model.step()

    model.faulty = False
    model.release()
    model.reconciler.publish(model.node.snapshots[-1])
    assert (await model.reconciler.reconcile(), model.host) == ([], model.theirs)
    model.store.close()
    print(dict(model.counts))
    assert len(+model.counts) == 7, "every kind of write and fault has happened"
