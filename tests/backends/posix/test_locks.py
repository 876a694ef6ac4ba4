"""Which locks a root gets, and what becomes of their holders."""

import errno
import fcntl
import json
import os
import shutil
import signal
from contextlib import nullcontext
from unittest import mock

import filelock
import pytest

import trialstore
from tests.helpers.processes import child, context, finish, wait_until
from tests.helpers.searching import bowl, search
from tests.helpers.stocked import cli, train
from tests.torture import mounting
from tests.torture.harness import move_to_host
from trialstore import LockTimeoutError, MisuseError, TrialBusyError
from trialstore._backends.posix import locks, mounts

ROOT_LINE = "20 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"


@pytest.mark.parametrize(
    ("about", "excludes"),
    [
        ("xfs /dev/sdb rw,attr2", True),
        ("tmpfs  rw", True),
        ("nfs4 srv:/export rw,vers=4.2,hard,local_lock=none", True),
        ("nfs srv:/nolock rw,vers=3,local_lock=posix", True),
        ("nfs srv:/export rw,vers=3,nolock,local_lock=all", False),
        ("nfs4 srv:/export rw,vers=4.1,local_lock=flock", False),
        ("lustre 10.0.0.1@o2ib:/fs rw,flock,lazystatfs", True),
        ("lustre 10.0.0.1@o2ib:/fs rw,localflock", False),
        ("lustre 10.0.0.1@o2ib:/fs rw,lazystatfs", False),
        ("ceph 10.0.0.1:/ rw,name=admin", True),
        ("gfs2 /dev/sdb rw", True),
        ("gfs2 /dev/sdb rw,localflocks", False),
        ("ocfs2 /dev/sdb rw,localflocks", False),
        ("fuse.sshfs me@srv: rw,user_id=0", False),
        ("cifs //srv/share rw,vers=3.1.1", False),
        ("notyetinvented none rw", False),
    ],
)
def test_only_a_flock_that_is_known_to_reach_every_host_is_trusted(about, excludes):
    text = f"{ROOT_LINE}21 20 0:50 / /data rw shared:2 master:1 - {about}\n"
    assert mounts.find_mount("/data/runs", text).flock_excludes == excludes


MOUNTINFO = (
    "30 20 0:30 / /data rw - autofs auto rw\n"
    + ROOT_LINE
    + r"""31 30 0:31 / /data rw - nfs srv:/ rw
32 31 0:32 / /data/my\040-\040runs rw - fuse a\040-\040b rw
33 20 0:33 / /home/scratch rw - tmpfs tmpfs rw
34 33 0:34 / /home/scratch/deep rw - xfs /dev/sdb rw
35 20 0:35 / /home rw - cifs //srv/home rw
36 99 0:36 / /adopted rw - 9p none rw
38 37 0:38 / /moved rw - lustre srv:/ rw
37 20 0:37 / /moved rw - tmpfs tmpfs rw
"""
)


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("/", "ext4"),
        ("/database", "ext4"),
        ("/data", "nfs"),
        ("/data/my - runs/a", "fuse"),
        ("/home/scratch/deep/a", "cifs"),
        ("/adopted/a", "9p"),
        ("/moved/a", "lustre"),
    ],
)
def test_a_path_is_on_the_mount_that_is_on_top(path, kind):
    assert mounts.find_mount(path, MOUNTINFO).kind == kind


@pytest.fixture
def remount(monkeypatch):
    def remount(kind, *options):
        monkeypatch.setattr(mounts, "mount_of", lambda _: mounts.Mount(kind, frozenset(options)))
        mounts.forget()

    yield remount
    mounts.forget()


def marker(root):
    return json.loads((root / ".trialstore.json").read_text())


def experiment_at(root, **options):
    return trialstore.Store(root, **options).experiment("task", "exp")


def test_a_root_keeps_the_locks_that_its_first_mount_chose(tmp_path, remount):
    remount("nfs", "nolock")
    trialstore.Store(tmp_path)
    remount("ext4")
    train(experiment_at(tmp_path).trial(0), [1])
    assert marker(tmp_path) == {"format": 1, "locks": "soft", "lease": 30}
    assert (tmp_path / "task/exp/.trialstore/guard.lock").is_dir()


def test_a_lease_is_recorded_until_another_is_given(tmp_path):
    for options, lease in [({"lease": "2m"}, 120), ({"locks": "soft"}, 120), ({"lease": 5}, 5)]:
        trialstore.Store(tmp_path, **options)
        assert marker(tmp_path) == {"format": 1, "locks": "soft", "lease": lease}


@pytest.mark.parametrize(
    "options", [{"locks": "flock"}, {"lease": 0}, {"locks": "native", "lease": 30}]
)
def test_a_bad_choice_of_locks_creates_nothing(tmp_path, options):
    with pytest.raises(MisuseError):
        trialstore.Store(tmp_path / "root", **options)
    assert not (tmp_path / "root").exists()


def test_each_worker_checks_its_own_mount(tmp_path, remount):
    experiment = experiment_at(tmp_path)
    remount("lustre", "localflock")
    with pytest.raises(MisuseError, match=r"lustre.*locks='soft'"):
        search(bowl, experiment, n_trials=1)
    assert "locks='soft'" in cli("gc", tmp_path, code=2).err
    assert experiment.trials() == []


def test_vouching_lasts_and_covers_only_the_kinds_of_mount_vouched_for(tmp_path, remount):
    for kind in ("gpfs", "beegfs", "ext4"):
        remount(kind)
        trialstore.Store(tmp_path, locks="native")
    for kind in ("gpfs", "beegfs"):
        remount(kind)
        assert trialstore.Store(tmp_path).root == tmp_path
    remount("cifs")
    with pytest.raises(MisuseError, match="cifs"):
        trialstore.Store(tmp_path)


def test_a_root_moved_to_fuse_says_how_to_switch_and_then_goes_on(tmp_path):
    if not mounting.can_mount("bindfs"):
        pytest.skip("needs bindfs")
    search(bowl, experiment_at(tmp_path / "local"), n_trials=1)
    (tmp_path / "back").mkdir()
    with mounting.bindfs(tmp_path / "back", tmp_path / "fuse") as point:
        root = shutil.move(tmp_path / "local", point / "root")
        with pytest.raises(MisuseError, match=r"fuse.*Stop all workers.*locks='soft'"):
            trialstore.Store(root)
        trialstore.Store(root, locks="soft")
        assert len(search(bowl, experiment_at(root), n_trials=2).trials) == 2


def _hold(root, host, held, go):
    """Own a trial and its metadata's lock, in step 2."""
    if host is not None:
        move_to_host(host)
    trial = experiment_at(root).trial(0)
    try:
        with trial.run() as run:
            for step in run.steps(2):
                with trial.storage.meta.edit() as data:
                    data["by"] = "first"
                    if step == 2:
                        held.set()
                        wait_until(go.exists)
    except trialstore.OwnershipLostError:
        return 7
    return 0


@pytest.fixture
def holding(tmp_path, request):
    def holding(host=None, **options):
        trial, held = experiment_at(tmp_path, **options).trial(0), context.Event()
        manager = child(_hold, tmp_path, host, held, tmp_path / "go")
        holder = manager.__enter__()
        request.addfinalizer(lambda: manager.__exit__(None, None, None))
        wait_until(held.is_set)
        return trial, holder

    return holding


@pytest.mark.parametrize("options", [{"locks": "native"}, {"lease": 1.5}], ids=["native", "soft"])
def test_a_slow_holder_keeps_what_it_has_and_a_timeout_names_it(
    tmp_path, holding, monkeypatch, options
):
    trial, holder = holding("node7", **options)
    monkeypatch.setattr(locks, "TIMEOUT", 0.1)  # a soft lock is still waited for for two leases
    with pytest.raises(LockTimeoutError) as raised:
        trial.storage.meta.save({"by": "second"})
    assert f"{trial.path}/.trialstore-meta.lock" in str(raised.value)
    assert f"process {holder.pid} on node7" in str(raised.value)
    with pytest.raises(TrialBusyError, match="node7"):
        train(trial, [1])
    (tmp_path / "go").touch()
    assert finish(holder) == 0
    assert (trial.status, trial.storage.meta.load()) == ("complete", {"by": "first"})


@pytest.mark.parametrize("name", ["0/.trialstore-meta.lock", ".trialstore/guard.lock"])
def test_a_native_lock_is_the_flock_that_every_release_takes(tmp_path, monkeypatch, name):
    trial = train(experiment_at(tmp_path).trial(0), [1])
    path = trial.path.parent / name
    monkeypatch.setattr(locks, "TIMEOUT", 0.01)
    with path.open("a") as theirs, pytest.raises(LockTimeoutError, match=name):
        fcntl.flock(theirs, fcntl.LOCK_EX)
        train(trial, [1, 2])
    with locks.locked(str(path), 0), pytest.raises(filelock.Timeout):
        filelock.FileLock(path).acquire(blocking=False)


def take_over(trial):
    wait_until(lambda: trial.status == "interrupted", "the lease to run out")
    with trial.run() as run:
        assert list(run.steps(3)) == [2, 3]
        trial.storage.meta.save({"by": "second"})


@pytest.mark.parametrize(("host", "lease"), [(None, 3600), ("node7", 1)])
def test_a_dead_holder_loses_its_soft_locks_and_on_its_own_host_at_once(holding, host, lease):
    trial, holder = holding(host, lease=lease)
    holder.kill()
    finish(holder)
    take_over(trial)
    assert (trial.status, trial.storage.meta.load()) == ("complete", {"by": "second"})


def test_a_frozen_holder_is_replaced_and_changes_nothing_when_it_wakes(tmp_path, holding):
    trial, holder = holding(lease=1)
    os.kill(holder.pid, signal.SIGSTOP)
    take_over(trial)
    (tmp_path / "go").touch()
    os.kill(holder.pid, signal.SIGCONT)
    assert finish(holder) == 7
    assert (trial.status, trial.step) == ("complete", 3)
    assert trial.storage.meta.load() == {"by": "second"}


@pytest.mark.parametrize(("old", "new"), [("native", "soft"), ("soft", "native")])
def test_the_kind_of_locks_changes_only_once_nobody_works(tmp_path, holding, old, new):
    _, holder = holding(locks=old)
    with pytest.raises(MisuseError, match=f"process {holder.pid} .* Stop all workers"):
        trialstore.Store(tmp_path, locks=new)
    holder.kill()
    finish(holder)
    take_over(experiment_at(tmp_path, locks=new).trial(0))
    assert marker(tmp_path)["locks"] == new


def _edit_and_lose_the_lock(folder, lost, go):
    """As a host does that is cut off from its NFS server: it is not told."""
    mounts.mount_of = lambda _: mounts.Mount("nfs4")
    try:
        with trialstore.FileMetaStorage(folder).edit() as data:
            data["first"] = True
            for fd in os.listdir("/proc/self/fd"):
                if os.path.realpath(f"/proc/self/fd/{fd}").endswith(".lock"):
                    fcntl.flock(int(fd), fcntl.LOCK_UN)
            lost.set()
            wait_until(go.exists)
    except trialstore.OwnershipLostError:
        return 7
    return 0


@pytest.mark.parametrize("successors_mount", ["nfs4", "ext4"])
def test_an_edit_that_lost_its_native_lock_does_not_land(tmp_path, remount, successors_mount):
    remount(successors_mount)
    folder = tmp_path / "meta"
    lost = context.Event()
    with child(_edit_and_lose_the_lock, folder, lost, tmp_path / "go") as first:
        wait_until(lost.is_set)
        with trialstore.FileMetaStorage(folder).edit() as data:
            data["second"] = True
            (tmp_path / "go").touch()
            assert finish(first) == 7
            assert (folder / ".trialstore-meta.lock").exists()
    assert trialstore.FileMetaStorage(folder).load() == {"second": True}
    assert not list(folder.glob("*.tmp"))


@pytest.mark.parametrize("call", ["pread", "preadv", "close", "open"])
@pytest.mark.parametrize("times", [1, 10**6])
def test_a_stale_handle_is_never_taken_for_a_missing_file(tmp_path, remount, call, times):
    storage = trialstore.FileStateStorage(tmp_path)
    storage.save("a", 1)
    storage.meta.save({"a": 1})
    remount("nfs4")
    real = getattr(os, call)
    failures = []

    def stale(target, *arguments):
        path = target if call == "open" else os.path.realpath(f"/proc/self/fd/{target}")
        if not str(path).endswith((".state", ".json")) or len(failures) == times:
            return real(target, *arguments)
        failures.append(path)
        if call == "close":  # it frees the descriptor even when it fails
            real(target)
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    def is_stale(error):
        return error.errno == errno.ESTALE

    reads = {"pread": [storage.meta.load], "preadv": [lambda: {"a": storage.safe_load("a")}]}
    for read in reads.get(call, [*reads["pread"], *reads["preadv"]]):
        failures.clear()
        expected = pytest.raises(OSError, check=is_stale) if times > 1 else nullcontext()
        with mock.patch.object(os, call, stale), expected:
            assert read() == {"a": 1}
        assert failures


def test_a_reader_that_meets_damage_leaves_the_locks_as_it_found_them(tmp_path):
    experiment = experiment_at(tmp_path)
    search(bowl, experiment, n_trials=1)
    books = experiment.path / ".trialstore"
    before = sorted(tmp_path.rglob("*.lock"))
    (books / "study.journal").write_text("{\n{}\n")
    (books / "experiment.json").write_text("{")
    for read in (lambda: trialstore.open_study(experiment), lambda: experiment.direction):
        with pytest.raises(trialstore.CorruptStateError):
            read()
    assert (
        sorted(tmp_path.rglob("*.lock")) == before == [books / "guard.lock", books / "study.lock"]
    )


def test_a_fuse_mount_that_wants_direct_reads_aligned_is_read_through_its_cache(tmp_path, remount):
    trialstore.save({"a": 1}, tmp_path / "a.state")
    # A local disk is such a mount, where it takes O_DIRECT at all.
    remount("fuse")
    assert trialstore.load(tmp_path / "a.state") == {"a": 1}


def test_a_mount_whose_flock_excludes_nobody_is_noticed(tmp_path, monkeypatch):
    trialstore.Store(tmp_path / "old")
    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", lambda *_: None)
        with pytest.raises(MisuseError, match="locks='soft'"):
            trialstore.Store(tmp_path / "old")
        trialstore.Store(tmp_path / "new")
    mounts.forget()
    assert json.loads((tmp_path / "new" / ".trialstore.json").read_text())["locks"] == "soft"
