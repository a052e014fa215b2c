"""Unpack conda-forge's build of this Python version for another platform: `create_python.py PLATFORM FOLDER`."""

import asyncio
import os
import sys
from pathlib import Path

from rattler import BuildString, GenericVirtualPackage, PackageName, Platform, Version, install, solve

# What the packages may assume of the system that runs them.
SYSTEMS = {"win-64": {"__win": "10"}, "linux-aarch64": {"__unix": "0", "__linux": "5.10", "__glibc": "2.36"}}


async def create(platform: str, folder: Path) -> None:
    system = [
        GenericVirtualPackage(PackageName(name), Version(value), BuildString("0"))
        for name, value in SYSTEMS[platform].items()
    ]
    python = f"python {sys.version_info.major}.{sys.version_info.minor}.*"
    records = await solve(["conda-forge"], [python], platforms=[Platform(platform), "noarch"], virtual_packages=system)
    await install(records, folder, platform=Platform(platform), show_progress=False)


if __name__ == "__main__":
    asyncio.run(create(sys.argv[1], Path(sys.argv[2]).resolve()))
    os._exit(0)  # rattler's threads can crash Python's shutdown
