"""Run the tests of frames on a Python that has only pytest: `python tests/frames/run_alone.py`."""

import sys
import types
from pathlib import Path

import pytest

HERE = Path(__file__).parent

if __name__ == "__main__":
    # An empty package, since trialstore's own __init__ imports its dependencies.
    package = sys.modules["trialstore"] = types.ModuleType("trialstore")
    package.__path__ = [str(HERE.parent.parent / "trialstore")]
    options = ["-q", "--noconftest", "-c", "/dev/null", "-p", "no:cacheprovider"]
    sys.exit(pytest.main([*options, str(HERE / "test_frames.py"), str(HERE / "test_sets.py")]))
