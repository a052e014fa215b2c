"""Unpack the headers of one pinned conda-forge package: `python fetch_headers.py NAME FOLDER`.

No wheel ships them. They are the same on every platform, so the linux-64 packages serve all.
"""

import asyncio
import hashlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

from rattler import Client
from rattler.package_streaming import download_to_path, extract

CHANNEL = "https://conda.anaconda.org/conda-forge/linux-64"
PACKAGES = {
    "highway": ("libhwy-1.4.0-h10be129_0", "8b70955d5e9a49d08945d4f8e2eab855b2efa5fce9cb9bc5e75d86764e6f2f38"),
    "onnxruntime": (
        "onnxruntime-cpp-1.24.2-hc421db2_0_cpu",
        "b7bfb985994f2fd5efec3e513e07f4ee54b5b452db93f9e3c377fbffc4a1561c",
    ),
}


def fetch(name: str, folder: Path) -> None:
    package, sha256 = PACKAGES[name]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        archive, unpacked = Path(scratch, f"{package}.conda"), Path(scratch, "package")
        url = f"{CHANNEL}/{archive.name}"
        # Not `download_and_extract`: it takes an expected hash, but does not compare it.
        asyncio.run(download_to_path(Client(), url, archive))
        if (found := hashlib.sha256(archive.read_bytes()).hexdigest()) != sha256:
            sys.exit(f"{url}: expected SHA-256 {sha256}, got {found}; nothing was unpacked")
        extract(archive, unpacked)
        shutil.move(unpacked / "include", folder)


if __name__ == "__main__":
    fetch(sys.argv[1], Path(sys.argv[2]))
    os._exit(0)  # rattler's threads can crash Python's shutdown
