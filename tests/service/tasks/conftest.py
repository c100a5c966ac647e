import pytest

from bench.server import Server
from service.cli import main
from tests.service.tasks import folders


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    """A folder for each model. `moods` takes only one length, so its texts are padded and not packed."""
    root = tmp_path_factory.mktemp("hub")
    folders.write(root / "vectors", folders.embedder_files())
    folders.write(root / "ranker", folders.text_files(["relevant"]))
    folders.write(root / "moods", folders.text_files(["sad", "calm", "glad"], length=folders.LONGEST))
    folders.write(root / "compass", folders.picture_files())
    return root


@pytest.fixture(scope="session")
def server(tmp_path_factory, server_env, hub):
    """With one model of each kind, so that requests need not name one. Tests leave it so."""
    folder = tmp_path_factory.mktemp("server")
    with Server(folder, hub / "vectors", hub / "compass", env=server_env) as running:
        for name in ("ranker", "moods"):
            assert main(["upload", str(hub / name), "--url", running.url]) == 0
        yield running
        assert "Traceback" not in running.log.read_text(), running.log.read_text()
