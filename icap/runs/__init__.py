"""Run folders. A folder is a cache of stages, for one set of settings and one source."""
