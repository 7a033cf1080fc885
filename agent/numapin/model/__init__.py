"""Workloads, the ledger of what they were granted, and the reasons. No I/O and no clock."""
