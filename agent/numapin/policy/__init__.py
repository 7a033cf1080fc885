"""What a container or claim asks for, and what it gets. No I/O and no clock."""
