"""Virtual environments that hold our package and links to some of this one's, so that nothing is downloaded."""

import os
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None, environment=None):
    """Everything that it prints."""
    done = subprocess.run(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def build_wheel(folder):
    """By way of an sdist, as a release is. Only if hatchling is not installed is the package index asked for it."""
    options = ["--no-isolation"] if find_spec("hatchling") else []
    run(sys.executable, "-m", "build", *options, "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def with_requirements(names):
    """These distributions, and all that pip would install with them."""
    todo, seen = [(name, "") for name in names], set()
    for name, extra in todo:
        if (key := (canonicalize_name(name), extra)) not in seen:
            seen.add(key)
            for needed in map(Requirement, distribution(name).requires or ()):
                if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                    todo += [(needed.name, its_extra) for its_extra in ("", *needed.extras)]
    return [distribution(name) for name in {name for name, _ in seen}]


class Environment:
    """Has the distributions in `names` with their requirements, and what `pip install --no-deps *source` adds."""

    def __init__(self, folder, names, *source):
        venv.create(folder, symlinks=True)
        self.folder = folder
        run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps", *source)
        packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        for one in with_requirements(names):
            for top in {file.partition("/")[0] for file in one.read_text("RECORD").splitlines()}:
                name = top.partition(",")[0]
                if name not in ("..", "__pycache__") and not (packages / name).is_symlink():
                    (packages / name).symlink_to(one.locate_file(name))

    def run(self, program, *arguments, cwd):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        environment["OMP_NUM_THREADS"] = "1"
        return run(self.folder / "bin" / program, *arguments, cwd=cwd, environment=environment)
