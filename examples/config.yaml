# A configuration for `--config`, or for the chart's `config` value. docs/configuration.md lists every key.
reservedCPUs: "0,8" # the kubelet's reservedSystemCPUs
wholeCores: prefer
isolatedNamespaces: [default]
rebalance:
  mode: advise
overrides:
  - matchLabels: {example.com/workload: telco}
    config:
      wholeCores: require
      singleNUMANode: require
