#!/bin/sh
# Submit from the folder that holds job.toml: sbatch slurm.sbatch
# This small job plans and writes, and submits a job for each worker, as slurm-workers.toml says.
# If it reaches its time limit, submit it again, and it does only the rest.
#SBATCH --job-name=countgeo
#SBATCH --cpus-per-task=2
#SBATCH --mem=4G
#SBATCH --time=24:00:00
#SBATCH --output=countgeo-%j.log
#SBATCH --signal=B:TERM@60

exec .venv/bin/countgeo infer --config job.toml --slurm slurm-workers.toml --workers 4 > summary.json
