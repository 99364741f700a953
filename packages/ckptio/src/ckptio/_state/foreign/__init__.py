"""Other libraries' data loaders, behind `ForeignLoader`."""
