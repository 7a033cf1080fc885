from concurrent.futures import ThreadPoolExecutor

from tests.support.agent import eventually
from tests.support.faulty_disk import FaultyDisk
from tests.support.runtime import BURSTABLE


def test_a_prepare_waits_for_the_disk_while_replies_go_on_and_a_kill_loses_no_claim(node, tmp_path, monkeypatch):
    disk = FaultyDisk(tmp_path, monkeypatch)
    first, second = node.claim("first", {"numa-1": 2}), node.claim("second", {"numa-1": 2})
    answers = [node.start().kubelet.prepare(first)]
    with ThreadPoolExecutor() as pool:
        with disk.being("blocked"):
            preparing = pool.submit(node.kubelet.prepare, second)
            # The sync that waits may be an earlier one. The CDI file shows that the claim has its CPUs.
            eventually(lambda: disk.saw("waiting") and len(list(node.agent.paths.cdi_dir.glob("*.json"))) == 2)
            assert node.run("web", BURSTABLE, cpu=0.1).cpus.bit_count() == 10
            assert node.run("db", cpu=2).cpus.bit_count() == 2
            assert not preparing.done()
        answers.append(preparing.result())
    assert not disk.saw("synced-on-main-thread")

    node.agent.kill()
    for file in node.agent.paths.cdi_dir.iterdir():
        file.unlink()  # only the store knows the claims now
    node.start()
    assert [node.run(f"user-{n}", BURSTABLE, env=env).cpus.bit_count() for n, env in enumerate(answers)] == [2, 2]
