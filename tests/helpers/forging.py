"""Change a file of ours, and give it the checksum that it would then have."""

import json

import xxhash

_JSON_FIELDS = [f"trialstore.{name}" for name in ("tree", "info", "shared", "sections")]


def take_apart(whole):
    """A state file's header, with the JSON within it parsed too, and its data."""
    end = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:end])
    metadata = header["__metadata__"]
    metadata.update({key: json.loads(metadata[key]) for key in _JSON_FIELDS if key in metadata})
    return header, whole[end:]


def put_together(header, data):
    metadata = header.get("__metadata__")
    if is_ours := isinstance(metadata, dict) and "trialstore.version" in metadata:
        texts = {key: json.dumps(metadata[key]) for key in _JSON_FIELDS if key in metadata}
        header = {**header, "__metadata__": {**metadata, **texts, "trialstore.checksum": "0" * 32}}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    start = len(text).to_bytes(8, "little") + text
    if is_ours:
        start = start[:48] + xxhash.xxh3_128_hexdigest(start).encode() + start[80:]
    return start + data
