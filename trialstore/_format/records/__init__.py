"""What is stored of a trial beside its tensors: the structs, and readers of what they hold."""

from trialstore._format.records.structs import (
    MAX_COUNT,
    Count,
    LoopFacts,
    Provenance,
    SearchState,
    Told,
    TrialFacts,
    UnixTime,
    check_info,
    facts_in,
)

__all__ = [
    "MAX_COUNT",
    "Count",
    "LoopFacts",
    "Provenance",
    "SearchState",
    "Told",
    "TrialFacts",
    "UnixTime",
    "check_info",
    "facts_in",
]
