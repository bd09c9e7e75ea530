"""Generates the package temper.v1 from the repository's .proto files while the wheel is built."""

import subprocess
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithMessages(build_py):
    def run(self) -> None:
        super().run()
        here = Path(__file__).resolve().parent
        target = here if self.editable_mode else self.build_lib
        subprocess.run([sys.executable, here / "generate.py", target], check=True)


setup(cmdclass={"build_py": BuildWithMessages})
