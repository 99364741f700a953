"""A run's folder over time, for the manager, the Trainer and the command.

A `RunFolder` is a place, a `Naming` for its steps and a `Retention`. Any number of processes read
it, alone or with its mirror as a `Run`. One `RunWriter` changes it.
"""
