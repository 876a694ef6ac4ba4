"""`trialstore copy`: from any back end to any other."""
