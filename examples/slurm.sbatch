#!/bin/bash
# Eight tasks run one search. Submit from the folder that is to hold runs/, on a shared mount:
#   sbatch examples/slurm.sbatch examples/digits.py
#SBATCH --job-name=search
#SBATCH --array=0-7
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# SIGUSR1 to this shell, 120 s before the limit. Allow for one step, one save, and the 60 s by
# which SLURM may be early.
#SBATCH --signal=B:USR1@120

warned=
trap 'warned=yes; kill -USR1 "$search"' USR1
# Preemption and scancel send SIGTERM to the job step themselves, and requeueing is then SLURM's
# decision. Passed on to srun, it would kill the step at once.
trap : TERM

# As a job step, since a preemption's first notice goes to those alone.
srun python "$@" &
search=$!

# A trapped signal ends a wait early, while the search is still saving.
while
    wait "$search"
    status=$?
    kill -0 "$search" 2>/dev/null
do :; done

if [ -n "$warned" ] && [ "$status" != 0 ]; then
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"
fi
exit "$status"
