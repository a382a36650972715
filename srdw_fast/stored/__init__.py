"""Every byte layout that the library writes, with its version and its validation."""
