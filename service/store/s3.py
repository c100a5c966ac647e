"""A store's objects in an S3 bucket. The endpoint and keys come from the usual AWS variables and files."""

import io
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from datetime import UTC, datetime, timedelta
from typing import BinaryIO

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from service.store.backend import CHUNK_BYTES
from service.store.errors import NotStored, StoreError, StoreFull

LONGEST_UPLOAD = timedelta(days=1)
"""S3 has no locks, so only age shows that an upload's writer has gone."""

_FULL = ("QuotaExceeded", "InsufficientStorage", "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded")
_CONFLICT_TRIES = 10


class Bucket:
    def __init__(self, url: str) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        if not self._bucket:
            raise StoreError("the store's address names no bucket; write s3://BUCKET/PREFIX")
        config = Config(
            connect_timeout=5,
            read_timeout=30,
            retries={"mode": "standard", "total_max_attempts": 3},
            max_pool_connections=32,
            # The store has checksums of its own, and not every S3 server understands the newer ones.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        with _explained("opened"):
            try:
                self._client = boto3.Session().client("s3", config=config)
            except ValueError as error:
                raise StoreError(f"the store could not be opened: {error}") from error
            self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)
        self._exclusive = False

    def names(self, folder: str) -> list[str]:
        return [name for name, _ in self._listing(folder)]

    def read(self, key: str) -> Iterator[bytes]:
        with _explained("read"):
            try:
                body = self._client.get_object(Bucket=self._bucket, Key=self._prefix + key)["Body"]
            except self._client.exceptions.NoSuchKey:
                raise NotStored(f"the store has no {key}") from None
            with closing(body):
                yield from body.iter_chunks(CHUNK_BYTES)

    def write(self, key: str, content: BinaryIO) -> None:
        with _explained("written"):
            self._client.upload_fileobj(content, self._bucket, self._prefix + key)

    def create(self, key: str, content: bytes) -> bool:
        if not self._exclusive:
            self.write("lock", io.BytesIO())
            if self._create("lock", b""):
                raise StoreError(
                    "the S3 server ignores If-None-Match, so replicas could overwrite each other's versions; "
                    "use a server that supports conditional writes"
                )
            self._exclusive = True
        return self._create(key, content)

    def remove(self, key: str) -> None:
        with _explained("written"):
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + key)

    def uploading(self) -> AbstractContextManager[None]:
        return nullcontext()

    def settled(self, folder: str) -> list[str]:
        cutoff = datetime.now(UTC) - LONGEST_UPLOAD
        with _explained("listed"), suppress(ClientError):  # Not every role may see unfinished multipart uploads.
            pages = self._client.get_paginator("list_multipart_uploads")
            for page in pages.paginate(Bucket=self._bucket, Prefix=f"{self._prefix}{folder}/"):
                for part in page.get("Uploads", []):
                    if part.get("Initiated", cutoff) < cutoff:
                        self._client.abort_multipart_upload(
                            Bucket=self._bucket, Key=part["Key"], UploadId=part["UploadId"]
                        )
        return [name for name, written in self._listing(folder) if written < cutoff]

    def _create(self, key: str, content: bytes) -> bool:
        with _explained("written"):
            for _ in range(_CONFLICT_TRIES):
                try:
                    self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=content, IfNoneMatch="*")
                    return True
                except ClientError as error:
                    if _code(error) == "PreconditionFailed":
                        return False
                    if _code(error) != "ConditionalRequestConflict":  # Another write to the key is still in flight.
                        raise
        raise StoreError("the store could not be written: other writes kept getting in the way; try again")

    def _listing(self, folder: str) -> list[tuple[str, datetime]]:
        prefix = f"{self._prefix}{folder}/"
        with _explained("listed"):
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
            items = [item for page in pages for item in page.get("Contents", [])]
        return [(item["Key"].removeprefix(prefix), item["LastModified"]) for item in items]


def _code(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "an error")


@contextmanager
def _explained(action: str) -> Iterator[None]:
    """The library's own messages hold the endpoint's address, which clients should not see."""
    what = f"the store could not be {action}"
    try:
        yield
    except ClientError as error:
        if _code(error) in _FULL or error.response.get("ResponseMetadata", {}).get("HTTPStatusCode") == 507:
            raise StoreFull(f"{what}: the bucket is full; raise its quota or delete a model") from error
        raise StoreError(
            f"{what}: S3 answered {_code(error)}; check the bucket's name, and the keys' rights"
        ) from error
    except NoCredentialsError as error:
        raise StoreError(f"{what}: no S3 keys were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY") from error
    except (BotoCoreError, Boto3Error) as error:
        raise StoreError(f"{what}: {type(error).__name__}; check the address, and AWS_ENDPOINT_URL if set") from error
