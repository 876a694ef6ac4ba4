"""An objective whose checkpoints share a tensor."""

from tests.helpers.stocked import Model


class FrozenBackbone:
    def __init__(self, before_step=lambda trial, step: None):
        self.before_step = before_step

    def __call__(self, trial, run):
        x = trial.suggest_float("x", 0, 1)
        run.track(model=(model := Model(frozen=True)))
        for step in run.steps(3):
            self.before_step(run.trial.id, step)
            model.advance(step)
            run.report(x + 1 / step)
        return run.value
