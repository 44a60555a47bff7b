#!/usr/bin/env bash
# A sweep as a Slurm job array. Each task does its share of the runs, one on each of its cores.
#
#     job=$(sbatch --parsable array.sbatch compression runs/compression)
#     sbatch --dependency=afterany:$job --wrap "gradwire report runs/compression"
#
# Submit it with gradwire's environment active. Submitting it again does what is left.
#SBATCH --job-name=gradwire
#SBATCH --array=0-5
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=9
#SBATCH --mem-per-cpu=2G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

gradwire sweep "${1:?name a shipped sweep or a sweep file}" --out "${2:?name the output folder}" &
sweep=$!

# Five minutes before the time limit, Slurm signals this shell. The runs then make checkpoints and stop.
trap 'again=yes; kill -USR1 $sweep' USR1
again=yes
while [[ $again ]]; do # the signal cuts `wait` short
    again=
    wait $sweep
    status=$?
done

if [[ $status == 75 ]]; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
