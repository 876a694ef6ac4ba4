"""What a store knows about its trials, and the rules by which that changes. No torch here."""
