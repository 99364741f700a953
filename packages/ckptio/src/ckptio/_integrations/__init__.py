"""Adapters for training frameworks. No other layer imports a framework.

Each is published by a module such as `ckptio.lightning`, so `import ckptio` does not load them.
"""
