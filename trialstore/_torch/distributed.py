from trialstore._ranks.messages import Ranks

__all__ = ["Ranks"]
