"""What belongs to a training run, though its state does not list it.

A state with an optimizer or a loader is a run. `with_run` adds the handlers that save and restore
its random state, schedulers, scaler, pending gradients and module flags, and that let the user's
changes to the optimizers' settings take effect. What they capture is part of a stored format.
"""
