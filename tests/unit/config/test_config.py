import pytest

from numapin.config.file import ConfigFile, read_config
from numapin.config.keys import Config
from numapin.documents import parse_documents
from numapin.errors import InputError


def read(text, labels=None, encoding="utf-8"):
    return ConfigFile(parse_documents(text.encode(encoding), "config.yaml"), "config.yaml").for_node(labels or {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("typed", ['"0,8"', "0,8", "0, 8", "[0, 8]", '["0", 8]', "\r\n- 0\r\n- 8"])
def test_cpu_lists_however_they_were_typed(typed, encoding):
    assert read(f"reservedCPUs: {typed}\r\n", encoding=encoding).reserved_cpus == 0x101


@pytest.mark.parametrize("typed", ["2", "2.0", "2000m", "1500m"])
def test_a_count_is_a_quantity(typed):
    assert read(f"reservedCPUCount: {typed}").reserved_cpu_count == 2


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n{}\n", "reservedCPUs:\nrebalance:\n"])
def test_nothing_means_the_defaults(text):
    assert read(text) == Config()


@pytest.mark.parametrize("typed", ["off", "false"])
def test_off_also_as_helm_passes_it_on(typed):
    assert read(f"rebalance: {{mode: {typed}}}").rebalance.mode == "off"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("reservedCpus: 0", 'reservedCpus: unknown key; did you mean "reservedCPUs"?'),
        ("wholeCores: required", 'wholeCores: "required" is not allowed; did you mean "require"?'),
        ("rebalance: {treshold: 1}", 'rebalance.treshold: unknown key; did you mean "threshold"?'),
        ("rebalance: {threshold: .nan}", "rebalance.threshold: "),
        ("reservedCPUs: 750m", 'reservedCPUs: "750m" is an amount'),
        ("reservedCPUs: 0-99999999999", "reservedCPUs: 99999999999 is above"),
        ('reservedCPUs: ""', "reservedCPUs: the list is empty"),
        ("{reservedCPUs: 0, reservedCPUCount: 1}", "keep one"),
        ("- a", "one YAML mapping"),
        ("overrides: [{matchLabels: {a: b}, config: {mode: x}}]", "overrides[0].config.mode: "),
    ],
)
def test_errors_name_the_file_the_key_and_the_cause(text, message):
    with pytest.raises(InputError) as raised:
        read(text)
    assert str(raised.value).startswith("config.yaml: ")
    assert message in str(raised.value)


def test_matching_overrides_apply_in_order():
    text = """
reservedCPUs: 0
rebalance: {mode: auto, hold: 1}
overrides:
  - {matchLabels: {dpdk: true}, config: {reservedCPUCount: 4, rebalance: {hold: 2}}}
  - {matchLabels: {dpdk: true, size: big}, config: {reservedCPUCount: 8}}
"""
    assert read(text, {"size": "big"}).reserved_cpus == 1
    config = read(text, {"dpdk": "true", "size": "big"})
    assert (config.reserved_cpus, config.reserved_cpu_count) == (None, 8)
    assert (config.rebalance.mode, config.rebalance.hold) == ("auto", 2)


def test_a_configuration_survives_being_stored():
    rules = [{"name": "a", "type": "zones", "zones": [1], "selector": {"matchLabels": {"a": "b"}}}]
    config = read_config({"reservedCPUs": [0, 8], "rules": rules, "rebalance": {"maxMemoryMoved": "1Gi"}})
    assert read_config(config.to_json()) == config
