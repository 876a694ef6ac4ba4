"""Flip one bit or cut the file short, half the time in its first 2 KiB, where headers are."""

import warnings
from functools import partial

import trialstore
from tests.torture import subjects
from tests.torture.harness import Loss, Row, generator, scaled


def damage(content, random):
    where = random.randrange(min(2048, len(content)) if random.random() < 0.5 else len(content))
    if random.random() < 0.25:
        return content[:where], f"cut at {where}"
    changed, bit = bytearray(content), random.randrange(8)
    changed[where] ^= 1 << bit
    return changed, f"bit {bit} of byte {where}"


def damage_repeatedly(row, path, load, count, random):
    content, refused = path.read_bytes(), 0
    refusal = trialstore.CorruptStateError if row.role == "ours" else Exception
    subjects.version_of(load())
    for _ in range(count):
        changed, case = damage(content, random)
        with open(path, "r+b") as file:  # in place, since it may be a hard link
            file.write(changed)
            file.truncate()
        with row.judging(case), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                state = load()
            except refusal:
                refused += 1
                continue
            subjects.version_of(state)
            if row.role == "ours":
                raise Loss("unnoticed")
    path.write_bytes(content)
    row.note = f"{refused} refused"
    return row


def run(folder, scale, seed):
    trialstore.save(subjects.state_of(1), whole := folder / "whole.state")
    subjects.Checkpoints().warm_up(folder / "root")
    checkpoint = subjects.Checkpoints().trial(folder / "root").checkpoints()[-1]
    [shared] = checkpoint.path.with_suffix(".shared").iterdir()
    plan = [
        ("a saved file", "ours", whole, partial(trialstore.load, whole), 1000),
        ("a checkpoint", "ours", checkpoint.path, lambda: checkpoint.load()["model"], 500),
        ("its shared file", "ours", shared, lambda: checkpoint.load()["model"], 500),
    ]
    for peer in (subjects.TorchSave(), subjects.Safetensors()):
        peer.save(subjects.state_of(1), path := folder / peer.name)
        plan.append((peer.name, "peer", path, partial(peer.load, path), 1000))
    for name, role, path, load, count in plan:
        row = Row("bit flip or truncation", name, role)
        yield damage_repeatedly(row, path, load, scaled(count, scale), generator(seed))
