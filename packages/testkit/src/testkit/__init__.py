"""The test and benchmark harness that Holdfast's packages share.

Import what you need from its modules; this one stays empty, so that pytest starts without torch.
"""
