"""What workloads get under the kubelet's static policy and under numapin, in the same guest."""
