"""Interrupts and power in the real agent, on plain files."""

import pytest
from click.testing import CliRunner

from numapin.cli.main import numapin
from tests.support.agent import Agent, eventually
from tests.support.irqs import Irqbalance, IrqTree, PowerTree
from tests.support.runtime import GUARANTEED

CONFIG = {
    "reservedCPUs": "0,8",
    "rebalance": {"intervalSeconds": 0.2},
    "isolation": {"interrupts": "away", "namespaces": ["default"]},
}


def test_a_release_after_a_kill_leaves_every_file_as_it_was(root, runtime):
    def files():
        return {file: file.read_text() for tree in (irqs, power) for file in tree.root.rglob("*") if file.is_file()}

    irqs, power, irqbalance = IrqTree(root), PowerTree(root), Irqbalance(root, 1, configured=1 << 15)
    irqs.add(30, "eth0-rx")
    irqs.add(31, "eth1-rx")
    before = files()
    annotations = {
        "cpu-c-states.crio.io": "max_latency:10",
        "cpu-freq-governor.crio.io": "performance",
        "irq-affinity.resource-policy.nri.io/pod": f"# {'long ' * 100}\nclaim: ['*eth1*']",
    }
    with Agent(root, CONFIG) as agent:
        runtime.wait_for_plugin()
        with pytest.raises(Exception, match='"turbo" is not one of'):
            runtime.run("refused", GUARANTEED, cpu=2, annotations={"cpu-freq-governor.crio.io": "turbo"})
        runtime.run("db", GUARANTEED, cpu=2, annotations=annotations)
        eventually(lambda: irqbalance.irqs == [31])
        assert (irqs[30], irqs[31], irqbalance.next_ban) == ("0,2-8,10-15", "1,9", 0x8202)
        assert (power.latency(9).read_text(), power.governor(9).read_text()) == ("10\n", "performance\n")

        agent.kill()
        agent.start()
        eventually(lambda: runtime.synchronizations == 2)
        released = CliRunner().invoke(numapin, ["release", f"--host-root={root}"])
        assert released.exit_code == 0, released.output
    irqbalance.kill()
    assert (files(), irqbalance.next_ban, irqbalance.irqs) == (before, 1 << 15, [])


@pytest.mark.parametrize("is_released", [True, False])
def test_an_agent_that_stops_deletes_its_state_only_after_a_release(root, runtime, is_released):
    IrqTree(root).add(30, "eth0-rx")
    state_dir = runtime.paths.state_dir
    with Agent(root, CONFIG) as agent:
        runtime.wait_for_plugin()
        runtime.run("db", GUARANTEED, cpu=2)
        eventually((state_dir / "late-starts.json").exists)
        if is_released:
            assert CliRunner().invoke(numapin, ["release", f"--host-root={root}"]).exit_code == 0
        assert agent.stop() == 0

    left = {path.name for path in state_dir.rglob("*") if not path.is_dir()}
    assert left == (set() if is_released else {"ledger.db", "late-starts.json", "control.sock"})
