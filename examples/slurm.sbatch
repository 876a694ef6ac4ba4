#!/bin/bash
# Eight tasks run one search. Submit from the folder that is to hold runs/, on a shared mount:
#   sbatch examples/slurm.sbatch examples/digits.py
# The arguments go to python. For several ranks in each task, start torchrun as a module:
#   sbatch examples/slurm.sbatch -m torch.distributed.run --standalone --nproc-per-node 2 train.py
# For a single job, delete the line with --array.
#SBATCH --job-name=search
#SBATCH --array=0-7
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# SIGUSR1 to this shell, 120 s before the limit. Allow for one step, one save, and the 60 s by
# which SLURM may be early.
#SBATCH --signal=B:USR1@120

# In an array, one task's SLURM_JOB_ID stands for the whole array.
job=$SLURM_JOB_ID
if [ -n "$SLURM_ARRAY_JOB_ID" ]; then
    job=${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}
fi

# Pass the notice on as SIGTERM, which torchrun forwards to its ranks. SIGUSR1 would kill it.
warned=
trap 'warned=yes; scancel --signal=TERM "$job"' USR1
# Preemption and scancel send SIGTERM to the job step themselves. This shell waits for the save.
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

# SLURM does not requeue a preempted job that exits within its grace time, so ask for that.
# A job that was cancelled is no longer RUNNING.
if [ "$status" != 0 ]; then
    about=$(scontrol show job "$job")
    if [[ $about == *JobState=RUNNING* && ( -n $warned || $about == *PreemptTime=[0-9]* ) ]]; then
        scontrol requeue "$job"
    fi
fi
exit "$status"
