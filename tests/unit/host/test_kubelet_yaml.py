from numapin.host.kubelet import read_kubelet


def test_the_last_of_a_repeated_key_counts_and_is_warned_of_once(tmp_path, caplog):
    (tmp_path / "config.yaml").write_text('reservedSystemCPUs: "0"\nreservedSystemCPUs: "0,1"\n')
    assert [read_kubelet(tmp_path).reserved_cpus for _ in range(2)] == [0b11, 0b11]
    assert caplog.text.count("line 2: the kubelet keeps only the last value") == 1
