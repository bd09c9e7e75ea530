"""Installs micromamba from conda-forge into a folder, for ./dev on a host that has none."""

import asyncio
import sys

import rattler


async def main(prefix: str) -> None:
    records = await rattler.solve(
        ["conda-forge"], ["micromamba=2"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
