#!/bin/bash
# kvlane run under real cluster managers: Grid Engine on one node, the others on two.
# shellcheck disable=SC2016 # the workers' scripts expand their own variables
set -u
# shellcheck source=tests/launch/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"
# shellcheck source=tests/clusters/sandbox.sh
source "$launch_dir/../clusters/sandbox.sh"
enter_sandbox slurm openmpi mpich gridengine
start_slurm 2
start_gridengine

# mpirun reaches node2 with this in place of ssh.
install /dev/stdin /run/remote-shell <<'END'
#!/bin/bash
while [[ $1 == -* ]]; do shift; done
exec on-node "$1" sh -c "${*:2}"
END
export OMPI_MCA_plm_rsh_agent=/run/remote-shell HYDRA_LAUNCHER_EXEC=/run/remote-shell
printf 'node1\nnode2\n' >/run/hosts

# check_launcher HOST_OF_WORKER_1
check_launcher() {
    (check_what_arrives) || exit
    check_a_job_assembles
    check_a_failure_is_named "$1"
    check_nothing_outlives KILL
    check_savers_save TERM -s 1 "$saver"
}

test_mpich() {
    ln -sf mpirun.mpich /usr/bin/mpirun
    placement=(--launcher mpi -H /run/hosts)
    (check_what_arrives) || exit
    check_a_job_assembles
}

test_open_mpi() {
    ln -sf mpirun.openmpi /usr/bin/mpirun
    placement=(--launcher mpi -H /run/hosts)
    check_launcher node2
}

# Two mpiruns that make and remove one folder at once can fail. Here the usual one can't be made.
test_open_mpi_runs_share_no_session_folder() {
    ln -sf mpirun.openmpi /usr/bin/mpirun
    placement=(--launcher mpi -H /run/hosts)
    export TMPDIR=$PWD
    touch "ompi.node1.$UID"
    check_a_job_assembles
    ! compgen -G 'kvlane-mpi-*' || fail 'a session folder stayed'
}

test_slurm() {
    placement=(--launcher slurm -H /run/hosts)
    check_launcher node2
}

test_slurm_in_an_allocation() {
    expect 0 salloc -N 2 -n 4 "$kvlane" run -n 3 -s 1 --launcher slurm sh -c 'hostname; exec "$0"' "$quitter"
    has_lines out '[worker '{0,2}'] node2' '[worker 1] node1' '[worker '{0,1,2}'] joined'
}

# Plain scancel is also what Slurm does at a time limit or a pre-emption.
test_slurm_preempts_a_batch_job() {
    local how job
    for how in TERM: USR1:--signal=USR1; do
        rm -rf running saved.* checkpoint
        job=$(sbatch --parsable -N 2 -n 4 -o out --wrap \
            "$(printf '%q ' exec "$kvlane" run -n 2 -s 1 --launcher slurm "$saver")")
        eventually test -e running
        # shellcheck disable=SC2086 # a flag or none
        scancel ${how#*:} "$job"
        eventually test -s saved.0 -a -s saved.1
        has_lines <(cat saved.[01]) "$(kill -l "${how%:*}")"{,}
        eventually nothing_runs
    done
}

test_open_mpi_is_signalled_with_the_rest() {
    ln -sf mpirun.openmpi /usr/bin/mpirun
    placement=(--launcher mpi -H /run/hosts)
    start_savers -s 1 "$saver"
    # shellcheck disable=SC2046 # several pids, mpirun's among them
    kill -TERM $(descendants_of "$launcher") 2>/dev/null
    savers_end_with TERM
}

# A manager that signals the processes of one host only reaches no agent on another.
test_mpirun_is_signalled_and_no_agent() {
    local mpi
    placement=(--launcher mpi -H /run/hosts)
    for mpi in openmpi mpich; do
        ln -sf "mpirun.$mpi" /usr/bin/mpirun
        start_savers -s 2 "$saver"
        # shellcheck disable=SC2046 # several pids
        kill -TERM $(pids_named mpirun) "$launcher"
        savers_end_with TERM
        has_lines out '[worker '{0,1}'] saved'
        is_empty err
    done
}

test_sge() {
    placement=(--launcher sge)
    check_launcher node1
}

test_sge_in_a_parallel_environment() {
    printf '%q ' "$kvlane" run -n 2 -s 1 --launcher sge "$quitter" >script
    expect 0 qrsh -now no -cwd -pe smp 3 bash script
    has_lines out '[worker '{0,1}'] joined'
}

run_tests
