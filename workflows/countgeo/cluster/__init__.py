"""Running tiles on Dask: a local cluster, an existing one, or SLURM jobs."""
