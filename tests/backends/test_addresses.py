import os
from pathlib import Path

import pytest

import trialstore

USES = [
    trialstore.Store,
    trialstore.FileStateStorage,
    trialstore.load,
    lambda path: trialstore.save(1, path),
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("address", ["ftp://bucket/x", "GS://bucket", Path("hdfs://host/x")])
def test_an_address_of_an_unknown_scheme_is_no_folder(tmp_path, monkeypatch, use, address):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(trialstore.MisuseError, match=r"(ftp|GS|hdfs):// is not supported"):
        use(address)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["./ftp://x", "run:1", "12:30/x"])
def test_a_folder_may_have_a_colon(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert trialstore.Store(name).root == (tmp_path / name)
