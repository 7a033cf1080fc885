"""The container runtime's side: the NRI plugin."""
