#!/bin/bash
# Trains until the run is finished, through as many time limits as that takes. One task is one worker:
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 train.sbatch CONFIG [KEY=VALUE...]
#SBATCH --job-name=distsess
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Time for one update and a save. Slurm may send it up to a minute sooner.
#SBATCH --signal=B:USR1@180

warned="" ended="" saved=""
trap 'warned=yes; kill -USR1 "$step"' USR1 # srun passes it on to the tasks
trap 'ended=yes' TERM                      # scancel or preemption, which the tasks hear too

# A partition's GraceTime signals the tasks alone, and Slurm requeues no job that then ends by itself.
is_preempted() { [[ $(scontrol show job "$SLURM_JOB_ID") == *PreemptTime=[0-9]* ]]; }

for attempt in 1 2 3; do
  # With that variable, --fresh holds for the first attempt alone.
  # When a task is lost, the others must live to commit, whatever the site's defaults.
  DISTSESS_ATTEMPT=$attempt srun --kill-on-bad-exit=0 --wait=0 \
    --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" distsess train "$@" cluster.launcher=slurm &
  step=$!
  while kill -0 "$step" 2>/dev/null; do wait "$step"; done # a signal cuts a wait short
  wait "$step"
  status=$?

  # 0 is finished, 2 a bad configuration and 75 saved. Anything else may be a lost task.
  if [[ $status == 0 || $status == 2 || $ended ]]; then
    break
  elif [[ $warned ]] || is_preempted; then
    scontrol requeue "$SLURM_JOB_ID"
    break
  elif [[ $status == 75 ]]; then
    # A node may be shutting down. If it was `distsess stop`, the next attempt ends at once, with 75.
    [[ $saved ]] && break
    saved=yes
  fi
done
exit "$status"
