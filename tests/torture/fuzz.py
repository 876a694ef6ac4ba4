"""Give each parser nonsense under a valid checksum, with a cap on memory and on time.

A loss is a bare exception, a hang, or `verify` disagreeing with whoever uses the file.
"""

import argparse
import collections
import copy
import datetime
import json
import logging
import pathlib
import re
import resource
import shutil
import signal
import traceback
import warnings
from contextlib import contextmanager
from functools import partial

import numpy as np
import safetensors.torch
import torch

import trialstore
from tests.helpers import forging
from tests.torture.harness import Loss, Row, generator, require, scaled
from trialstore._cli import details, listing, paths, verification
from trialstore._format import documents

MEMORY, SECONDS = 100 * 2**20, 3
ODD = [
    *(None, True, False, 0, 1, -1, 3, 2**28, 2**40, 2**62, 2**70, 10**400),
    *(1e-9, 0.5, -2.5, 1e308, float("nan"), float("inf")),
    *("", "a", "0", "nan", "..", "a/b", "\0", "\ud800", "\x1b[2J", "x" * 300, "'|V0'", "'O'"),
    *([], [[]], [None], ["a", 2**28], [0, 2**70], [2**31, 2**31], [1] * 100_000, [2**62] * 20_000),
    *({}, {"a": 1}, {"1": None}, {"dict": [1]}, {"tensor": "none"}, {"bytes": {"tensor": "count"}}),
    json.loads("[" * 150 + "]" * 150),
]


def _places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from _places(node[key])


def mutated(document, random, within=lambda document: document):
    """A copy with one value replaced, by an odd one or one from elsewhere, or removed."""
    document = copy.deepcopy(document)
    places = list(_places(within(document)))
    (node, key), (other, at), how = random.choice(places), random.choice(places), random.random()
    if how < 0.1:
        del node[key]
        return document, f"{key!r} removed"
    if how < 0.5 and isinstance(node[key], str) and node[key].startswith('{"name"'):
        inner, case = mutated(json.loads(node[key]), random)
        node[key] = json.dumps(inner)
        return document, f"in {key!r}, {case}"
    node[key] = copy.deepcopy(other[at]) if how < 0.35 else random.choice(ODD)
    return document, f"{key!r} = {node[key]!r:.60}"


class _Hang(BaseException):
    pass


def _hang(*_):
    raise _Hang


@contextmanager
def capped():
    """CPU time, so that a busy machine changes nothing. A loop in C is seen when it returns."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    used = int(pathlib.Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + MEMORY, limits[1]))
    signal.signal(signal.SIGPROF, _hang)
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        yield
    except _Hang:
        raise Loss("hang") from None
    except Loss:
        raise
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        raise Loss("bare exception", f"{error!r:.200} at {where.filename}:{where.lineno}") from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def judge(verified, path, use):
    """`verify` finds a fault if `use` meets one, and then the message names the file."""

    def verify():
        return verification.verify(paths.locate(str(verified)), lambda done, total: None).damaged

    found = verify()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            use()
            complaints = []
        except trialstore.TrialStoreError as error:
            complaints = [str(error)]
    said = [str(each.message) for each in caught]
    named = [text for text in complaints + said if path.name in text or "lost its record" in text]
    agree = bool(found) == bool(named) or (found and not verify())  # it may be mended in silence
    require(agree, "disagreement", f"{found} against {complaints + said}")
    # Other choices, or more values, make a sound file of another search.
    unnamed = [text for text in complaints if not re.search("search space|several values", text)]
    require(named or not unnamed, "unnamed", complaints)
    return bool(found)


def every_kind_of_value():
    weights, record = torch.arange(6.0).view(2, 3), [("a", "<i4"), ("b", "<f8", (2,))]
    return {
        "tensors": [weights, weights, weights.t(), torch.nn.Parameter(torch.ones(2))],
        "unusual": [torch.ones(2, dtype=torch.complex64), torch.empty(0, 3), weights.bfloat16()],
        "count": torch.tensor(2**33),
        "sparse": [weights.to_sparse(), weights.to_sparse_csr()],
        "quantized": torch.quantize_per_tensor(weights, 0.5, 1, torch.qint8),
        "arrays": [np.ones((2, 2), order="F"), np.zeros((2, 2), record, order="F"), np.int8(1)],
        "bytes": [b"short", bytes(300)],
        "collections": [{1}, (2,), collections.deque([3], 4), collections.defaultdict(list, a=[])],
        "mappings": [torch.nn.Linear(1, 1).state_dict(), argparse.Namespace(a=1)],
        "scalars": [2**70, float("inf"), 1j, range(3), pathlib.Path("a"), torch.Size([1])],
        "moments": [datetime.datetime(2000, 1, 1, tzinfo=datetime.timezone.utc), torch.float16],
    }


def usual_values():
    return {"model": torch.nn.Linear(1, 1).state_dict(), "rest": (np.ones(2), 2**70, b"a", [{}])}


def _objective(trial, run):
    x = trial.suggest_float("x", 0.1, 1, log=True) + trial.suggest_int("n", 0, 4, step=2)
    trial.suggest_categorical("kind", ["a", None])
    for step in run.steps(3):
        run.report(x / step, other=step)
    return run.value


def _search(root, n_trials):
    experiment = trialstore.Store(root).experiment("t", "e")
    scheduler = trialstore.ASHA(reduction_factor=2)
    options = {"n_trials": n_trials, "scheduler": scheduler, "seed": 0, "progress": False}
    return experiment, trialstore.optimize(_objective, experiment, **options)


def _use(root, searches):
    experiment = trialstore.Store(root).experiment("t", "e")
    found = paths.locate(str(experiment.path)).look()
    listing.trials(found, listing.select(found, "value", None, []))
    details.describe(paths.locate(str(experiment.path / "0")), None)
    with experiment.trial("long").run() as run:
        for _ in run.steps(61):
            run.report(0)
    if searches:
        _search(root, 3)
        trialstore.summary_study(experiment)


def _state_file(whole, random, within=lambda header: header):
    header, data = forging.take_apart(whole)
    header, case = mutated(header, random, within)
    return forging.put_together(header, data), case


def _info(whole, random):
    return _state_file(whole, random, lambda header: header["__metadata__"]["trialstore.info"])


def _plain(whole, random):
    fields, case = mutated(json.loads(whole), random)
    return documents.to_bytes(fields), case


def _sealed(whole, random, within=lambda document: document):
    document, case = mutated(json.loads(whole), random, within)
    within(document)["checksum"] = documents.checksum(within(document))
    return documents.to_bytes(document), case


def _record(whole, random):
    return _sealed(whole, random, lambda document: document["trialstore"])


def _journal(whole, random):
    lines = [documents.parse_line(line) for line in whole.splitlines()]
    at = random.randrange(len(lines))
    lines[at], case = mutated(lines[at], random)
    return b"".join(map(documents.format_line, lines)), f"line {at + 1}: {case}"


def _make_store(root):
    experiment, _ = _search(root, 2)
    with experiment.trial("long").run() as run:
        for step in run.steps(60):
            run.report(9 + step, other=0)
    return max(experiment.trials()[:2], key=lambda trial: trial.step)


def _states(folder, count, random):
    plain = {"a": torch.ones(2, 3), "b": torch.arange(2)}
    for name, save, share in (
        ("a state of usual values", partial(trialstore.save, usual_values()), 1),
        (
            "a state of every kind",
            lambda to: trialstore.save(every_kind_of_value(), to),
            1,
        ),
        ("plain safetensors", partial(safetensors.torch.save_file, plain, metadata={"a": ""}), 0.1),
    ):
        (path := folder / name / "fuzzed.state").parent.mkdir()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            save(path)
        row, whole, refused = Row("nonsense", name), path.read_bytes(), 0
        for _ in range(scaled(count, share)):
            content, case = _state_file(whole, random)
            path.write_bytes(content)
            with row.judging(case), capped():
                refused += judge(path, path, lambda path=path: trialstore.load(path))
        row.note = f"{refused} refused"
        yield row


def run(folder, scale, seed):
    logging.getLogger("trialstore").disabled = True
    yield from _states(folder, scaled(4000, scale), generator(seed, "states"))
    sound, root = folder / "sound", folder / "root"
    trial = _make_store(sound)
    plan = [
        ("a checkpoint's info", "t/e/long/step-000060.state", _info, 500, False),
        ("a history segment", "t/e/long/steps.history/000050.json", _sealed, 150, False),
        ("a record", f"t/e/{trial.id}/meta.json", _record, 300, True),
        ("a paused trial's record", f"t/e/{1 - int(trial.id)}/meta.json", _record, 300, True),
        ("the journal", "t/e/.trialstore/study.journal", _journal, 650, True),
        ("the settings", "t/e/.trialstore/experiment.json", _plain, 50, True),
        ("the marker", ".trialstore.json", _plain, 50, False),
    ]
    for subject, name, change, count, searches in plan:
        row, random, refused = Row("nonsense", subject), generator(seed, subject), 0
        for _ in range(scaled(count, scale)):
            shutil.rmtree(root, ignore_errors=True)
            shutil.copytree(sound, root)
            content, case = change((sound / name).read_bytes(), random)
            (root / name).write_bytes(content)
            with row.judging(case), capped():
                refused += judge(root, root / name, lambda searches=searches: _use(root, searches))
        row.note = f"{refused} refused or mended"
        yield row
