"""The build unpacks a downloaded package only if it has the pinned hash."""

import hashlib
import importlib.util
from pathlib import Path

import pytest

CONTENT = b"a package"


@pytest.fixture
def script(monkeypatch):
    """With a download and an archive format that need no network."""
    pytest.importorskip("rattler", reason="a requirement of the build alone")
    spec = importlib.util.spec_from_file_location("script", Path(__file__).parents[1] / "cpp/cmake/fetch_headers.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    async def download(_client, _url, path):
        path.write_bytes(CONTENT)

    def extract(archive, folder):
        (folder / "include").mkdir(parents=True)
        (folder / "include/header.h").write_bytes(archive.read_bytes())

    monkeypatch.setattr(module, "download_to_path", download)
    monkeypatch.setattr(module, "extract", extract)
    return module


def test_the_pinned_package_is_unpacked(script, tmp_path):
    script.PACKAGES["highway"] = ("libhwy", hashlib.sha256(CONTENT).hexdigest())
    script.fetch("highway", tmp_path / "highway")
    assert (tmp_path / "highway/header.h").read_bytes() == CONTENT


def test_any_other_is_refused_and_leaves_nothing(script, tmp_path):
    with pytest.raises(SystemExit, match=f"expected SHA-256 .*, got {hashlib.sha256(CONTENT).hexdigest()}"):
        script.fetch("highway", tmp_path / "highway")
    assert not list(tmp_path.iterdir())
