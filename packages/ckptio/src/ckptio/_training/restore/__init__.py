"""Put a checkpoint's entries back into live objects, exactly or not at all.

A `Restoration` first makes a `Plan` for each entry, which changes nothing, and applies the plans
only if all entries fit. Some mistakes show only in what the caller does next. A `Watch` reports
those at the next save.
"""
