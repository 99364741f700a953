"""Bytes at a path or a URL.

`locate` turns what the user passed into a `Store`: local, S3, another fsspec file system, or HTTP.
Later layers use that interface, and never ask which one it is. A store is read as a `Source`.
"""
