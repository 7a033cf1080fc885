"""Host settings that NRI cannot reach. `reconciler` changes and restores them, with a driver for each kind."""
