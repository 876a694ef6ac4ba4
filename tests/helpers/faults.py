"""Faults and counts at the file system's calls, which need no name from inside the package."""

import itertools
import json
import os
import threading
from pathlib import Path


def before_each_record(action, set_attribute=setattr):
    """Call ``action(trial_id, record)`` just before a trial's record is published in a folder.

    That is by the rename of a meta.json, or of a fork's whole folder. In the tests' own process,
    pass ``monkeypatch.setattr``.
    """
    replace = os.replace

    def watched(source, target):
        source, target = Path(source), Path(target)
        if target.name == "meta.json" and not target.parent.name.startswith(".trialstore"):
            action(target.parent.name, json.loads(source.read_text())["trialstore"])
        elif (source / "meta.json").exists():
            action(target.name, json.loads((source / "meta.json").read_text())["trialstore"])
        replace(source, target)

    set_attribute(os, "replace", watched)


def before_each_background_write(monkeypatch, action):
    """Call ``action(number)`` before a thread other than the main one starts to write a file.

    The numbers count from 1.
    """
    open_file = os.open
    numbers = itertools.count(1)

    def watched(path, flags, *arguments, **options):
        is_staging = flags & os.O_EXCL and os.fspath(path).endswith(".tmp")
        if is_staging and threading.current_thread() is not threading.main_thread():
            action(next(numbers))
        return open_file(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", watched)


def calls_of(monkeypatch, *names):
    """A list that gains an item at each call of those functions of `os`."""
    calls = []

    def counted(function):
        def call(*arguments, **options):
            calls.append(arguments)
            return function(*arguments, **options)

        return call

    for name in names:
        monkeypatch.setattr(os, name, counted(getattr(os, name)))
    return calls
