"""The live objects of a run: capture their state, check that a saved one fits, and restore it.

`handlers.resolve` turns the user's mapping into a `State`, with a `Handler` for each entry. No
other module asks what kind of object an entry is. A `Restoration` makes a `Plan` for each entry,
which changes nothing, and applies the plans only if all entries fit. Some mistakes show only in
what the caller does next, and a `Watch` reports those at the next save.
"""
