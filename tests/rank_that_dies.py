"""`rg`, in which the rank that DYING_RANK names is killed in step 11. For torchrun."""

import os
import signal

from rgcore.cli import main
from rgcore.training.learner import Learner

advance = Learner.advance


def advance_or_die(self):
    if self.step == 10 and os.environ["RANK"] == os.environ["DYING_RANK"]:
        os.kill(os.getpid(), signal.SIGKILL)
    return advance(self)


if __name__ == "__main__":
    Learner.advance = advance_or_die
    main()
