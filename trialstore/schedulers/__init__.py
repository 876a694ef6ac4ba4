"""Which trial to pause, resume, fork or retire. Use them as `trialstore.ASHA` and the like."""
