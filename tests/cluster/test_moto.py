"""moto passes a check of one conditional write after another, and then loses entries."""

import pytest

import trialstore
from tests.cluster import servers


def test_moto_is_refused_before_anything_is_stored():
    with servers.moto() as (bucket, _):
        for _ in range(2):
            with pytest.raises(trialstore.MisuseError, match=r"moto.*not atomic"):
                trialstore.Store(f"{bucket}/runs")
