#!/bin/bash
# Runs one search across a SLURM allocation, and goes on in the next when the time is up.
# With Rungway's environment active, in a folder that all nodes see: sbatch search.sbatch spec.yaml
# Options before the file's name replace these, as in: sbatch --nodes=4 --gpus-per-node=8 ...
#SBATCH --job-name=rungway
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

spec=${1:?name a spec, as in: sbatch search.sbatch spec.yaml}

# One job at a time can use a home, so each spec gets its own.
export RUNGWAY_HOME=${RUNGWAY_HOME:-$(dirname "$(realpath "$spec")")/.rungway/$(basename "$spec")}

# Only with exec does the warning reach Rungway.
exec rungway run "$spec" "${@:2}"
