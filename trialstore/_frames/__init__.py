"""All that trialstore knows of CPython's frames, bytecode and sets. Nothing here imports torch.

`make pythons` tests this package on each supported version of Python. On any version, `self_check`
tries it on a function of its own before a user's loop depends on it.
"""
