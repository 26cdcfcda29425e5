"""The application that writes a run folder from inside someone else's training loop.

It has no hooks: a job calls it, as `rgcore.Recorder` or through one of the callbacks.

    Recorder            checks the job's calls, and keeps rg's failures away from the job
      Session           decides what happens at each step, and after a restart
        Sampler         the model's side: copies its matrices, and analyses the copies
        RecordingFolder the disk's side: metrics, captures, fits, and what is set aside

That is all there is in one process. In a distributed job, the package `ranks` goes around the same
`Session` on rank 0, and the other ranks lend it their samplers.

`Recorder.step` runs at every step on every rank, whereas a sampler works only at the sampled
steps. So whatever is to watch each step belongs in `Recorder`, beside the session and the
`JobOptimizers`.
"""

RG_API_VERSION = (1, 3)
