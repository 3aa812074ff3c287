"""The record of a run's checkpoints, and the means to go back to one of them.

Each rank appends what it saves to a `journal`. The supervisor replays the journals into a `catalog`, on which
`restore/` and `thinning` act. It gives the next attempt an `inventory`, against which each rank can `verify`
the state that it has loaded.

- A *stage* is one model's training, and a *segment* is the part of it that one attempt trained.
- A *pause* is the time between two updates.
- A *generation* is what all ranks wrote in one pause. It is a checkpoint if it includes weights.
- A *version* is the content that one generation gave to one path.
- The *handed* path is the one that fills `{checkpoint}` in the command of a restart.
"""
