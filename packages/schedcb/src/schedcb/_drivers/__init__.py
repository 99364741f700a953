"""The drivers, which run a schedule from a training framework's hooks.

A driver tells the schedule how long the run is, when to start, and when an epoch ends. Drivers
build on `BaseSchedule` and the modules below it, which know no framework. The public `Schedule` and
`ScheduleCallback` derive from them. This file imports nothing, so Lightning stays optional.
"""
