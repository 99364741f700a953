"""The zip archive of a torch file: its index, and its records with their checksums.

It treats the pickle as one more record of bytes.
"""
