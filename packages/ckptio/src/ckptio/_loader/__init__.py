"""`ResumableLoader`, a layer over torch's DataLoader that resumes at any batch."""

from ckptio._loader.resumable import ResumableLoader

__all__ = ["ResumableLoader"]
