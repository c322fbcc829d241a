"""Starting a job's processes: the checks before that, the local launcher, and each service's own start."""
