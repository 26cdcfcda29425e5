"""From a spec to trained weights.

Read it in this order:

    start       decides whether to train, resume, analyse again or do nothing
    launch      builds the `Experiment`, opens the run folder, and starts the `Trainer`
    loop        the `Trainer`: step, observe, checkpoint, evaluate
    learner     one step: gradients, optimizer, interventions

Under torchrun, rank 0 does all of that. The other ranks only take steps, in `follower`.
"""
