"""Say what to do when `load` is given a folder or a shard index, and not one state."""

import json

from trialstore._backends.base import MARKER, Folder
from trialstore._checks import OURS, natural
from trialstore._errors import CorruptStateError, NotAFileError
from trialstore._format import documents
from trialstore._format.header import MAX_HEADER, read_bytes
from trialstore._storage import states

_LOADABLE = (states.SUFFIX, ".safetensors", ".pt", ".pth", ".ckpt", ".bin")
_INDEX = ".index.json"
_DISTRIBUTED = "a checkpoint of torch.distributed. Read it with torch.distributed.checkpoint.load"
_SHARDS = "Load each shard and merge the dicts, or give the folder to from_pretrained"


def about_folder(folder: Folder) -> NotAFileError:
    """Return the error for a load of `folder`."""
    names = sorted(folder.names(), key=natural)
    steps = states.steps_in(names)
    files = [name for name in names if name.endswith(_LOADABLE)]
    if steps:
        newest = f"{folder.label}/{states.step_file(steps[-1])}"
        what = (
            f"a trial's folder. Load one of its checkpoints, such as {newest}, or use trial.load()"
        )
    elif OURS in names:
        what = "an experiment's folder. Open it with Store.experiment, and use best().load()"
    elif folder.stat(MARKER) is not None:
        what = "a store's root. Open it with Store, and load a checkpoint of one of its trials"
    elif ".metadata" in names and any(name.endswith(".distcp") for name in names):
        what = f"the folder of {_DISTRIBUTED}"
    elif any(name.endswith(_INDEX) for name in names):
        what = f"the folder of a model that is saved in shards. {_SHARDS}"
    elif files:
        what = f"a folder. Name one file in it, such as {folder.label}/{files[0]}"
    else:
        what = "a folder, with no file in it that is named as a state is. Name the file itself"
    return NotAFileError(f"{folder.label} is {what}.")


def about_index(folder: Folder, file: str) -> CorruptStateError | None:
    """Return the error for a load of `file`, if that only lists the shards of a checkpoint."""
    label = f"{folder.label}/{file}"
    if file == ".metadata" and any(name.endswith(".distcp") for name in folder.names()):
        return CorruptStateError(f"{label} is the index of {_DISTRIBUTED}, from its folder.")
    with folder.open(file) as source:
        start = bytes(read_bytes(source, 0, 64)).decode("utf-8-sig", errors="replace")
        if not start.lstrip().startswith("{") or source.size > MAX_HEADER:
            return None
        data = read_bytes(source, 0, source.size)
    try:
        shards = sorted(set(json.loads(data)["weight_map"].values()))
        first = f"{shards[0]:.200}"
    except (IndexError, RecursionError, *documents.MALFORMED):
        return None
    return CorruptStateError(
        f"{label} is a shard index. It holds no weights, and only lists the files that do, such as "
        f"{first}. {_SHARDS}."
    )
