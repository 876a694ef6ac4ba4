"""The ranks of one run. Rank 0 holds the claim, and they all meet at each step's end."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from trialstore._errors import MisuseError, OwnershipLostError, RemoteError, TrialStoreError
from trialstore._ranks.messages import Ranks, is_lost_contact
from trialstore._run.blame import Blame, summary_of
from trialstore._run.checkpoints.checkpointer import Checkpointer
from trialstore._run.hooks import Hooks
from trialstore._run.owner import Claimant, Past
from trialstore._run.peers import Peers, Position, StepEnd
from trialstore._run.ranks.joint import JointCheckpointer
from trialstore._store.record import Cause, Outcome, Status
from trialstore._store.trial_dir import TrialDir
from trialstore._torch.tracker import Tracker

T = TypeVar("T")


def peers_of(trial: TrialDir, blame: Blame, ranks: Ranks | None, together: bool) -> Peers:
    """The peers of a run under a process group. `ranks` are a distributed search's, if any."""
    ranks = ranks or Ranks(together)
    return Peers(trial, blame) if ranks.size == 1 else RankPeers(trial, blame, ranks)


class RankPeers(Peers):
    """Several ranks that run one trial together."""

    is_alone = False

    def __init__(self, trial: TrialDir, blame: Blame, ranks: Ranks) -> None:
        super().__init__(trial, blame)
        self._ranks = ranks
        self._prune: RemoteError | None = None  # any rank's, once they have met on it
        self._is_preempted = False
        self._token = ""  # of rank 0's lease, once it has the claim

    def claim(self, hooks: Hooks) -> Past:
        self._ranks.listen()
        claim = partial(Peers.claim, self, hooks)
        past, claimed, self._token = self._ranks.lead(lambda: (claim(), *self._claimed()))
        if claimed != self.trial.id:
            self.trial = TrialDir(self.trial.experiment, claimed)
        return past

    def _claimed(self) -> tuple[str, str]:
        """On rank 0: the trial's id, and the token of the lease that holds it."""
        assert isinstance(self.owner, Claimant)
        return self.trial.id, self.owner.claim.lease.token

    def checkpointer(self, tracker: Tracker) -> Checkpointer:
        claim = self.owner.claim if isinstance(self.owner, Claimant) else None
        return JointCheckpointer(tracker, self.trial, claim, self._ranks, self._token)

    def meet(self, own: Position) -> Position:
        return self._meet(own, None)

    def _meet(self, own: Position, prune: RemoteError | None) -> Position:
        if self._prune is not None:
            return own
        said = self._ranks.gather((own, prune), "meet")
        positions = [position for position, _ in said]
        self._prune = next((prune for _, prune in said if prune is not None), None)
        first = positions[0]
        for rank, position in enumerate(positions):
            leaves_alone = position.is_leaving != first.is_leaving and self._prune is None
            if position.step != first.step or leaves_alone:
                raise MisuseError(
                    f"Rank 0 {_doing(first)}, and rank {rank} {_doing(position)}. A `break` must "
                    "happen on every rank, in the same step: decide it by a value that they all "
                    "have."
                )
        is_last = any(position.is_last for position in positions)
        return own._replace(is_last=is_last, is_due=first.is_due)

    def raise_prune(self) -> None:
        if self._prune is not None:
            self._prune.reraise()

    def meet_to_leave(self, step: int, prune: BaseException | None) -> BaseException | None:
        self._meet(Position(step, is_leaving=True), None if prune is None else RemoteError(prune))
        return prune if prune is not None or self._prune is None else self._prune.error()

    def agree(self, own: StepEnd) -> StepEnd:
        votes = self._ranks.gather(own, "agree")
        return StepEnd(
            outcome=votes[0].outcome,
            wants_stop=any(vote.wants_stop for vote in votes),
            is_signalled=any(vote.is_signalled for vote in votes),
            wants_pause=any(vote.wants_pause for vote in votes),
            is_whole=all(vote.is_whole for vote in votes),
        )

    def lead(self, action: Callable[[], T]) -> T:
        return self._ranks.lead(action)

    def withdraw_if_idle(self, never_looped: bool, error: BaseException | None) -> bool:
        withdraw = partial(self.owner.withdraw_if_idle, never_looped, error)
        # After an error, the other ranks may never get here.
        return self.lead(withdraw) if self._ranks.failure is None else withdraw()

    def note_signal(self) -> None:
        # torchrun answers one rank's death with a SIGTERM to the others. That is no preemption.
        self._is_preempted = self._ranks.death() is None
        super().note_signal()

    def fail(self, error: BaseException) -> None:
        if self._ranks.failure is not None:
            return
        outcome = self._own_outcome(error)
        first = self._ranks.fail(error, outcome)
        # Under NCCL, rank 0 may wait in a collective until it is killed, and write nothing.
        is_first = first.rank == self._ranks.rank != 0
        if is_first and self._token and outcome.status is Status.FAILED:
            with suppress(OSError, TrialStoreError):  # it must not hide the error
                self.trial.note_failure(self._token, outcome)

    def _own_outcome(self, error: BaseException) -> Outcome:
        where = f" (on rank {self._ranks.rank})" if self._ranks.rank else ""
        summary = summary_of(error) + where
        if is_lost_contact(error) and not self._is_preempted:
            reason = str(self._ranks.death() or f"a rank was lost: {summary}")
            return Outcome(Status.INTERRUPTED, Cause.DEATH, reason)
        if isinstance(error, OwnershipLostError):
            return Outcome(Status.INTERRUPTED, Cause.ERROR, summary)
        # The device may be waiting in a collective that another rank will never join.
        return self._blame.outcome_of(error, where, tries_device=False)

    def outcome_after(self, error: BaseException) -> Outcome:
        first = self._ranks.failure
        outcome = self._own_outcome(error) if first is None else first.outcome
        return outcome or Outcome(Status.INTERRUPTED, Cause.ERROR, summary_of(error))

    def raise_first_cause(self, error: BaseException | None) -> None:
        self._ranks.raise_first_cause(error)

    def leave(self) -> None:
        super().leave()
        self._ranks.leave()


def _doing(position: Position) -> str:
    verb = "left its loop at" if position.is_leaving else "goes on after"
    return f"{verb} step {position.step}"
