"""Install and uninstall packages. No other part of depcheck changes files or starts a process.

`_operations` has the public functions, and updates the running process afterwards. `_installer`
runs pip or uv. `_folder` moves a distribution's files, and puts them back after a failure.
`_lock` makes other processes wait.
"""

from depcheck._install._operations import install, install_quietly, uninstall, warn_to_restart

__all__ = ["install", "install_quietly", "uninstall", "warn_to_restart"]
