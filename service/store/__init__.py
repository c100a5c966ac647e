"""The durable home of uploaded models: their bytes and their options. Any number of replicas can share one store."""

from service.store.errors import Damaged, NotStored, StoreError, StoreFull
from service.store.record import Record, digest_files
from service.store.store import Store, open_store

__all__ = ["Damaged", "NotStored", "Record", "Store", "StoreError", "StoreFull", "digest_files", "open_store"]
