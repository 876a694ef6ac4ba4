"""The entry point of ``python -m trialstore``."""

from trialstore._cli import main

main()
