"""Reading the configuration's `pools`."""

import pytest
import yaml

from numapin.config.file import ConfigFile, read_config
from numapin.config.options import OFF, Options
from numapin.errors import InputError
from numapin.model.workloads import Qos


def read(*pools):
    return ConfigFile([yaml.safe_load(f"pools: [{', '.join(pools)}]")], "config.yaml").for_node({})


def test_every_key_is_read_and_survives_the_store():
    config = read(
        """{name: llm, namespaces: "a, team-*", per: "label: app", minCPUs: 2000m, maxCPUs: 4.0, keep: 2, cpus: 4-7,
            match: {containers: vllm, labels: {app: [x, "y*"], gpu: true}, qos: burstable},
            siblings: shared, burst: numa, zoneChoice: spread,
            defaults: {spread: 2.0, numapin.dev/isolated: off, memory-types: [dram, hbm]}}""",
        "{name: batch, namespaces: '*', match: [{}, {namespaces: b}], background: true}",
        "{name: 7, namespaces: [a], defaults: {pool: shared}}",
    )
    llm, batch, seven = config.pools
    assert (llm.namespaces, llm.per, llm.cpus) == (("a", "team-*"), "label:app", 0xF0)
    assert (llm.min_cpus, llm.max_cpus, llm.keep) == (2, 4, 2)
    assert (llm.match[0].containers, llm.match[0].qos) == (("vllm",), (Qos.BURSTABLE,))
    assert llm.match[0].labels == {"app": ("x", "y*"), "gpu": ("true",)}
    assert llm.options == Options(spread=2, isolated=OFF, memory_types=frozenset({"dram", "hbm"}))
    assert (len(batch.match), seven.match, seven.name) == (2, (), "7")
    assert read_config(config.to_json()) == config


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("name: Shared, namespaces: a", '"Shared" is a built-in pool'),
        ("name: a b, namespaces: a", "is not a name of at most 63"),
        ("name: p", "pools[0].namespaces: this key is required"),
        ("name: p, namespaces: []", "name the namespaces that may use the pool"),
        ("name: p, namespaces: Team", 'pools[0].namespaces: "Team" cannot match'),
        ("name: p, namespaces: a, per: pods", 'did you mean "pod"'),
        ("name: p, namespaces: a, per: 'label:'", 'pools[0].per: "" cannot match'),
        ("name: p, namespaces: a, match: {container: x}", 'did you mean "containers"'),
        ("name: p, namespaces: a, match: {containers: VLLM}", 'pools[0].match.containers: "VLLM" cannot match'),
        ("name: p, namespaces: a, match: {labels: {app: 'x,y'}}", 'pools[0].match.labels: "x,y" cannot match'),
        ("name: p, namespaces: a, match: {qos: Burst}", 'did you mean "Burstable"'),
        ("name: p, namespaces: a, minCPUs: 2", "minCPUs needs `per`"),
        ("name: p, namespaces: a, per: pod, background: true", "background is for members on shared CPUs"),
        ("name: p, namespaces: a, per: pod, minCPUs: 3, maxCPUs: 2", "maxCPUs (2) is below minCPUs (3)"),
        ("name: p, namespaces: a, per: node, keep: 2", "per: node has one instance"),
        ("name: p, namespaces: a, per: pod, keep: 2, minCPUs: 2, cpus: 1-3", "minCPUs and keep need 4"),
        ("name: p, namespaces: a, defaults: {spraed: 2}", 'did you mean "spread"'),
        ("name: p, namespaces: a, defaults: {memory: near}", 'pools[0].defaults: memory: "near" is not allowed'),
        ("name: p, namespaces: a, defaults: {zones: 1}", "zones is a rule for whole pods"),
        ("name: p, namespaces: a, defaults: {pool: other}", 'pool: "other" is not allowed'),
        ("name: p, namespaces: a, per: pod, defaults: {pool: shared}", "sends the members elsewhere"),
        ("name: p, namespaces: a, per: pod, siblings: shared, defaults: {one-thread-per-core: true}", "contradict"),
    ],
)
def test_a_mistake_is_named(keys, message):
    with pytest.raises(InputError) as error:
        read(f"{{{keys}}}")
    assert message in str(error.value)


def test_two_pools_cannot_have_one_name():
    with pytest.raises(InputError, match='two pools are named "p"'):
        read("{name: p, namespaces: a}", "{name: p, namespaces: b}")
