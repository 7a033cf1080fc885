"""What the agent would do, worked out by the real manager with stand-ins for Kubernetes."""
