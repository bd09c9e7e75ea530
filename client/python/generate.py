"""Writes the package temper.v1, the API's messages with their type stubs, under a folder."""

import subprocess
import sys
from pathlib import Path

PROTOS = Path(__file__).resolve().parents[2] / "proto"
# What only the controller and its workers exchange.
INTERNAL = {"controller", "destinations", "task", "worker_service"}


def main(target: Path) -> None:
    files = [path for path in sorted(PROTOS.glob("temper/v1/*.proto")) if path.stem not in INTERNAL]
    if not files:
        sys.exit(f"{PROTOS} is missing; build the SDK inside a checkout of Temper")
    options = [f"--proto_path={PROTOS}", f"--python_out={target}", f"--pyi_out={target}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, *files], check=True)
    (target / "temper/v1/__init__.py").touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
