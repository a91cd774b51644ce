"""The parent's side of a worker: the pool, devices, leases and launchers."""
