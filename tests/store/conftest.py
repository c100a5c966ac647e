import pytest

from service.store import open_store


@pytest.fixture
def location(tmp_path):
    return tmp_path / "store"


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
