"""Run test_shared_stores.py in a virtual machine that has the Linux NFS server and two clients."""

import subprocess
import sys

import pytest

from tests.cluster import servers

REPOSITORY = servers.HERE.parents[1]


@pytest.mark.timeout(3600)
def test_the_shared_stores_tests_pass_on_nfs():
    with servers.scratch() as folder:
        (folder / "run.sh").write_text(
            f"cd {REPOSITORY}\n"
            f"TRIALSTORE_TEST_IN_NFS_GUEST=1 {sys.executable} -B -m pytest -q --tb=short "
            "--timeout=900 -p no:cacheprovider tests/cluster/test_shared_stores.py\n"
        )
        shared = [REPOSITORY, sys.prefix, sys.base_prefix]
        subprocess.run(
            [servers.HERE / "nfs_guest.sh", folder, folder / "run.sh", *shared], check=True
        )
