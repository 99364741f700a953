"""One object in one file: `save`, `save_async`, `load` and `verify`.

Background saves go through a `JobQueue`, of which each manager and plugin has its own.
"""
