import functools
import shutil
import uuid

import botocore.session
import pytest

from bench.local_s3 import BUCKET, local_s3
from service.store import open_store


@pytest.fixture(scope="session")
def s3_variables(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed")
    with local_s3(tmp_path_factory.mktemp("s3")) as variables, pytest.MonkeyPatch.context() as patch:
        # Otherwise each store that is opened parses the description of S3's API again.
        patch.setattr(botocore.session, "create_loader", functools.cache(botocore.session.create_loader))
        yield variables


@pytest.fixture(params=["directory", "s3"])
def location(request, tmp_path, monkeypatch):
    if request.param == "directory":
        return tmp_path / "store"
    for name, value in request.getfixturevalue("s3_variables").items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def store(location):
    return open_store(location)


@pytest.fixture
def files(tmp_path):
    """Makes the files of an upload from their names and contents."""

    def make(contents):
        folder = tmp_path / f"upload{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        for index, content in enumerate(contents.values()):
            (folder / str(index)).write_bytes(content)
        return {name: folder / str(index) for index, name in enumerate(contents)}

    return make
