import signal
import subprocess
import sys

import pytest

from lightning_ddpx.run import atomic
from tests.meds.folders import disk_of

# By its path, since importing the package takes seconds. The signal's default action kills within the write.
KILLED_WHILE_WRITING = """
import pathlib, resource, runpy, signal, sys
write_text = runpy.run_path(sys.argv[1])["write_text"]
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
write_text(pathlib.Path(sys.argv[2]), "new" * 100)
"""


def test_a_full_disk_leaves_the_previous_file_and_nothing_else(tmp_path):
    atomic.write_text(path := tmp_path / "summary.json", "old")
    with disk_of(10**5), pytest.raises(OSError, match=r"cannot write .*summary\.json: File too large"):
        atomic.write_text(path, "new" * 10**5)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_kill_leaves_the_previous_file_and_the_next_write_tidies_up(tmp_path):
    atomic.write_text(path := tmp_path / "summary.json", "old")
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, atomic.__file__, path])
    assert killed.returncode == -signal.SIGXFSZ
    assert path.read_text() == "old" and len(list(tmp_path.iterdir())) == 2
    atomic.write_text(path, "new")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "new"
