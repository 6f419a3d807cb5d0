"""`Lease`, under the name that it has as a single file."""

from sandpool.lease import AlreadyRan, Lease, LeaseError, LeaseLost

__all__ = ["AlreadyRan", "Lease", "LeaseError", "LeaseLost"]
