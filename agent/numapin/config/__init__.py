"""What people write: the configuration, annotations and claim parameters. No I/O and no clock."""
