"""The peers that take more than one call to use."""

import warnings

import optuna
import torch
from optuna.artifacts import FileSystemArtifactStore, download_artifact, upload_artifact
from safetensors.torch import load_file, save_file

from benchmarks.harness import sync

optuna.logging.set_verbosity(optuna.logging.WARNING)
warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")


def save_safetensors_durably(tensors, path):
    save_file(tensors, path)
    sync(path, path.parent)


def load_safetensors(path):
    """`load_file` only maps the file. The copy reads it, and makes the tensors the caller's own."""
    return {name: tensor.clone() for name, tensor in load_file(path).items()}


class Artifacts:
    """Optuna's artifact store takes and gives files, so a state goes through torch.save."""

    def __init__(self, folder):
        self.store = FileSystemArtifactStore(folder)
        self.local = folder / "local.pt"
        self.study = optuna.create_study()

    def save(self, state):
        torch.save(state, self.local)
        return upload_artifact(
            artifact_store=self.store, file_path=str(self.local), study_or_trial=self.study
        )

    def load(self, artifact):
        download_artifact(
            artifact_store=self.store, file_path=str(self.local), artifact_id=artifact
        )
        return torch.load(self.local)
