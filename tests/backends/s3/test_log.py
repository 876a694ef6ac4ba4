"""An experiment's log and blobs, when they are damaged, expired or deleted."""

import gzip
import json

import pytest

import trialstore
from tests.helpers import buckets
from tests.helpers import proxy as proxies
from tests.helpers.stocked import FROZEN_BYTES, cli, train
from tests.helpers.training import count, counted, experiment_at
from trialstore import CorruptStateError, TrialStoreWarning
from trialstore._backends.s3 import log
from trialstore._backends.s3.client import Bucket
from trialstore._backends.s3.state import LogState
from trialstore._format import documents


def flipped(data):
    return data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]


def forged(**fields):
    return lambda data: documents.format_line({**documents.parse_line(data), **fields})


def reopened(address):
    buckets.forget()
    return experiment_at(address)


def test_a_snapshot_only_saves_time(address, proxy):
    count(experiment_at(address).trial(0), 40)
    (snapshot,) = buckets.keys(address, "snapshot")
    costs = []
    for harm in (bytes, flipped, None):
        buckets.change(snapshot, harm)
        proxy.seen.clear()
        trial = reopened(address).trial(0)
        assert (counted(trial), len(trial.history), trial.status) == (40, 40, "complete")
        costs.append(len(proxy.seen))
    assert costs[0] < 25 < min(costs[1:])


def test_a_large_state_is_summarised_between_rare_snapshots(address, proxy):
    meta = experiment_at(address).trial(0).storage.meta
    meta.save({"large": "x" * 50_000})  # so that a snapshot is due every 128 entries
    notes = experiment_at(address).trial(1).storage.meta
    for turn in range(80):
        notes.save({"turn": turn})  # three entries
    assert sum("snapshot" in path for method, path, _ in proxy.seen if method == "PUT") == 2
    summaries = buckets.keys(address, "/summaries/")
    assert [int(key[-20:-8]) for key in summaries] == [160, 192, 224]
    costs = []
    for key, harm in [(summaries[0], bytes), (summaries[0], None), (summaries[1], flipped)]:
        buckets.change(key, harm)
        proxy.seen.clear()
        assert reopened(address).trial(1).storage.meta.load() == {"turn": 79}
        costs.append(len(proxy.seen))
    assert costs[0] < 45 and costs == sorted(set(costs))


def test_a_state_is_made_again_by_its_own_operations(address):
    experiment = experiment_at(address)
    train(experiment.trial(0), [3, 2, 1], frozen=True).fork("é ü")
    with experiment.trial(1).run():
        state = experiment._dir.folder._volume.state()
    again = LogState().after(json.loads(json.dumps(state.ops())))
    assert (again.ops(), again.blobs, again.grants) == (state.ops(), state.blobs, state.grants)
    assert again.pool.keys() == state.pool.keys() and state.pool and state.grants


@pytest.mark.parametrize(
    ("harm", "error", "cause"),
    [
        (None, CorruptStateError, "is missing, so its log has a gap.*lifecycle"),
        (flipped, CorruptStateError, "does not match its checksum"),
        (lambda data: b"", CorruptStateError, "does not match its checksum"),
        (forged(previous="another"), CorruptStateError, "does not follow"),
        (forged(ops=7), CorruptStateError, "is damaged"),
        (forged(ops=[["put", "../x", 0.0, ""]]), CorruptStateError, "outside its folder"),
        (forged(ops=[["blob", "x", 0.0, "../../x", 1]]), CorruptStateError, "not valid"),
        (forged(ops=[["close", "x"]]), CorruptStateError, "is damaged"),
        (forged(format=2), trialstore.FormatVersionError, "Upgrade"),
    ],
)
def test_a_bad_entry_is_named(address, harm, error, cause):
    count(experiment_at(address).trial(0), 1)
    buckets.change(buckets.keys(address, "/entries/")[2], harm)
    with pytest.raises(error, match=f"000000000003.json .*{cause}"):
        reopened(address)


def test_a_log_whose_oldest_entries_expired_is_read_but_takes_no_more(address):
    count(experiment_at(address).trial(0), 33)
    buckets.change(buckets.keys(address, "/entries/")[0])
    trial = reopened(address).trial(0)
    assert counted(trial) == 33
    with pytest.raises(CorruptStateError, match=r"lifecycle rule.*trialstore copy"):
        count(trial, 34)


@pytest.mark.parametrize("harm", [flipped, None])
def test_verify_names_a_bad_entry_even_if_the_snapshot_covers_it(address, tmp_path, harm):
    count(experiment_at(address).trial(0), 33)
    buckets.change(buckets.keys(address, "/entries/")[2], harm)
    buckets.forget()
    said = cli("verify", f"{address}/task/experiment", code=1).out
    assert "000000000003.json" in said and "trialstore copy can rescue" in said
    cli("copy", address, tmp_path)
    assert counted(experiment_at(tmp_path).trial(0)) == 33
    buckets.change(*buckets.keys(address, "snapshot"))
    buckets.forget()
    said = cli("verify", address, code=1).out
    assert "000000000003.json" in said and "rescue" not in said


def test_an_error_after_an_entry_has_landed_does_not_take_its_blobs(address, monkeypatch):
    storage, real = experiment_at(address).trial(0).storage, Bucket.create

    def create(bucket, key, data):
        etag = real(bucket, key, data)
        if b'"blob"' in data:
            raise TimeoutError("as from a user's SIGALRM handler")
        return etag

    storage.save("a", 1)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(Bucket, "create", create)
        storage.save("a", 2)
    assert storage.load("a") == 2


@pytest.mark.parametrize("made_anew", [False, True])
def test_a_prefix_that_was_emptied_is_not_remembered(address, proxy, made_anew):
    count((trial := experiment_at(address).trial(0)), 2, values=[5, 6])
    for key in buckets.objects(address):
        buckets.change(key)
    if made_anew:  # by another process, to the same length
        with proxies.bypassed():
            count(experiment_at(address).trial(0), 2, values=[7, 8])
    assert trial.history == ({1: 7, 2: 8} if made_anew else {})
    count(experiment_at(address).trial(0), 3)
    assert counted(reopened(address).trial(0)) == 3


def test_a_listing_is_read_past_its_first_page(address, monkeypatch):
    count(experiment_at(address).trial(0), 9)
    real = Bucket.objects
    monkeypatch.setattr(Bucket, "objects", lambda *a, **k: real(*a, **{**k, "MaxKeys": 2}))
    monkeypatch.setattr(log, "_BATCH", 3)
    assert counted(reopened(address).trial(0)) == 9


def blob_of(trial, name):
    volume = trial._dir.folder._volume
    return volume.blobs + volume.state().find(f"{trial.id}/{name}").blob


@pytest.mark.parametrize("harm", [flipped, lambda data: data[:-1], lambda data: b"", None])
def test_a_damaged_checkpoint_is_found_and_a_resume_falls_back(address, harm):
    count(trial := experiment_at(address).trial(0), 9, pause_at=2)
    buckets.change(blob_of(trial, "step-000002.state"), harm)
    with pytest.raises(CorruptStateError, match=r"step-000002\.state is damaged"):
        trial.load()
    assert "step-000002.state" in cli("verify", address, code=1).out
    with pytest.warns(TrialStoreWarning, match="falls back to step 1"):
        assert count(trial, 3) == [2, 3]


def test_verify_reads_a_header_that_this_process_remembers(address):
    count(trial := experiment_at(address).trial(0), 1)
    buckets.change(blob_of(trial, "step-000001.state"), lambda data: data.replace(b"box", b"fox"))
    assert "step-000001.state" in cli("verify", address, code=1).out


@pytest.mark.parametrize("harm", [flipped, None])
def test_a_shared_blob_that_is_damaged_is_not_shared_further(address, harm):
    train(experiment_at(address).trial(0), [1], frozen=True)
    (key,) = (key for key, size in buckets.objects(address).items() if size > FROZEN_BYTES)
    buckets.change(key, harm)
    with pytest.warns(TrialStoreWarning, match="written anew"):
        trial = train(reopened(address).trial(1), [2, 1], frozen=True)
    assert trial.load()["model"]["backbone"][-1] == FROZEN_BYTES // 4 - 1


def test_an_experiments_objects_work_where_another_tool_copied_them(address, proxy):
    count(experiment_at(address).trial(0), 33)
    target = buckets.new_address()
    for key in buckets.objects(address):
        copy = f"{target.rpartition('/')[2]}/{key.partition('/')[2]}"
        buckets.server().copy_object(
            Bucket=buckets.BUCKET, Key=copy, CopySource=f"{buckets.BUCKET}/{key}"
        )
    other_etag = forged(etag="as on an encrypted bucket")
    (snapshot,) = buckets.keys(target, "snapshot")
    buckets.change(snapshot, lambda data: gzip.compress(other_etag(gzip.decompress(data))))
    proxy.seen.clear()
    assert counted(trial := experiment_at(target).trial(0)) == 33 and len(proxy.seen) < 25
    assert count(trial, 34) == [34] and counted(experiment_at(address).trial(0)) == 33


def test_usage_counts_the_log_and_so_all_that_the_bucket_holds(address):
    experiment = experiment_at(address)
    for steps in (2, 40):
        count(experiment.trial(0), steps)
        stored = sum(buckets.objects(f"{address}/task/experiment").values())
        assert experiment.usage().disk_bytes == experiment.gc().remaining_bytes == stored
