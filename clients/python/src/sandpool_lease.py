"""The name under which `Lease` was first published."""

from sandpool.lease import AlreadyRan, Lease, LeaseError, LeaseLost

__all__ = ["AlreadyRan", "Lease", "LeaseError", "LeaseLost"]
