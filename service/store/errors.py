"""What the store raises. Messages reach clients, so they hold no server paths."""


class StoreError(Exception):
    """The store could not be read or written."""


class StoreFull(StoreError):
    """There is no room for an upload."""


class NotStored(StoreError):
    """The model or version is not in the store."""


class Damaged(StoreError):
    """One version cannot be read back as it was written. Other versions are not affected."""
