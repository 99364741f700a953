"""The public `Schedule`: the core class, with the hooks that Poutyne calls."""

from schedcb._drivers._poutyne import PoutyneSchedule


class Schedule(PoutyneSchedule):
    """Builds a scheduler when training starts, steps it, and saves and restores it.

    This class wraps any scheduler. Each of torch's schedulers also has a subclass, which takes the
    same options.

    Examples:
        >>> swa = Schedule(lambda opt, length: SWALR(opt, 0.01, length), interval="epoch")

    Args:
        factory: Builds the scheduler from the optimizer and the run's length, in steps or epochs
            according to `interval`. It is called again for each restore.
        interval: Whether the scheduler steps after each optimizer step or after each epoch.
        warmup: The length of a linear warm-up that multiplies the scheduler's value: a number of
            optimizer steps, or a string such as "3ep", "10%" or "100M tokens".
        param: What to schedule: a key of the param groups, or a key and an index.
        monitor: The name of the metric to pass to the scheduler's `step`.
        total_steps: The number of optimizer steps in the run. It overrides the trainer's estimate.
        tokens_per_step: The tokens in one optimizer step, over all ranks and accumulated batches.
            With it, any length may be a string such as "2B tokens".
        on_change: What to do if a state was saved with other arguments. "adopt" switches to this
            schedule at the saved position, "warn" keeps the saved one, and "error" raises.
    """
