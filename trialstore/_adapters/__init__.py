"""What the trainers' adapters share. Like them, it uses only trialstore's public names."""
