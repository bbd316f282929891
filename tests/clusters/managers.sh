#!/bin/bash
# Programs started straight by Open MPI, MPICH and Slurm, on one node and on two.
# The commands in single quotes are for each rank's shell to expand.
# shellcheck disable=SC2016
set -uo pipefail
# shellcheck source=tests/clusters/jobs.sh
source "${SOURCE_DIR:?}/tests/clusters/jobs.sh"
enter_sandbox slurm openmpi mpich socat
start_slurm 2

# As ssh would, this gives its words to a shell. Open MPI keeps files in TMPDIR for each node.
cat >/run/remote-shell <<'END'
#!/bin/bash
mkdir -p "/run/tmp-$1"
TMPDIR=/run/tmp-$1 exec on-node "$1" sh -c "${*:2}"
END
chmod +x /run/remote-shell
readonly mpirun=(mpirun.openmpi --oversubscribe --bind-to none)
readonly mpirun_on_both=("${mpirun[@]}" --mca plm_rsh_agent /run/remote-shell -H 'node1:2,node2:1' -n 3)

# under VARIABLE LAUNCHER...: three ranks sum, each in a wrapper that checks its rank.
under() {
    expect 0 "${@:2}" sh -c 'line=$(allreduce) && echo "$line" | grep "^rank $(printenv "$0") "' "$1"
    has_sums out 3
}

test_one_host_needs_no_setting() {
    under OMPI_COMM_WORLD_RANK "${mpirun[@]}" -n 3
    is_empty err
    under PMI_RANK mpirun.mpich -n 3
    is_empty err
    under SLURM_PROCID srun -N 1 -n 3
    is_empty err
    under PMI_RANK srun --mpi=pmi2 -N 1 -n 3
}

# Each job's rank 1 comes only when both of the others are waiting.
side_by_side() {
    local script='[ "$(printenv "$0")" = 0 ] || until [ -e go ]; do sleep 0.02; done; exec allreduce'
    rm -f go sums log
    start env KVLANE_LOG=info "${@:2}" -n 2 sh -c "$script" "$1"
    start env KVLANE_LOG=info "${@:2}" -n 2 sh -c "$script" "$1"
    eventually has_joined 2
    touch go
    finish
    has_sums sums 2 2
}

test_jobs_on_one_host_keep_apart() {
    side_by_side OMPI_COMM_WORLD_RANK "${mpirun[@]}"
    side_by_side PMI_RANK mpirun.mpich
    side_by_side SLURM_PROCID srun -w node1
}

test_ranks_may_run_one_job_after_another() {
    expect 0 "${mpirun[@]}" -n 3 sh -c 'allreduce && allreduce && allreduce'
    has_sums out 3 3 3
}

# Rank 2 stays in the first job, as its output goes into a full pipe, while rank 1 seeks the second.
test_a_rank_that_is_early_for_the_next_job_at_one_address_waits() {
    local pipe
    export KVLANE_TOKEN=sesame KVLANE_LOG=info WORLD_SIZE=3 MASTER_ADDR=node1 MASTER_PORT=29501
    mkfifo full
    exec {pipe}<>full
    dd if=/dev/zero of=full oflag=nonblock bs=4k count=1k 2>/dev/null
    start env RANK=0 sh -c 'allreduce && allreduce'
    start env RANK=1 sh -c 'allreduce && allreduce'
    start env RANK=2 sh -c 'stdbuf -oL allreduce >full && allreduce'
    eventually logged 'waits for the scheduler: .*an earlier job'
    head -c 4096 <&"$pipe" >/dev/null
    finish
    [[ $(grep -c 'the sum is 6' sums) == 5 ]] || fail 'a sum is missing'
}

test_only_its_own_user_can_join_a_job_on_one_host() {
    local socket port as_nobody=(setpriv --reuid=65534 --regid=65534 --clear-groups)
    local rank=(env WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=node1 MASTER_PORT=29500)
    start "${rank[@]}" RANK=0 KVLANE_LOG=info allreduce
    eventually has_joined 1
    socket=$(ss -Hxl | grep -o 'kvlane-[0-9a-f]\{32\}')
    port=$(sed -n 's/.*listening on 127.0.0.1://p' log)

    expect 0 socat -u "ABSTRACT-CONNECT:$socket" STDOUT
    [[ -s out ]] || fail 'its own user got no answer'
    expect 0 "${as_nobody[@]}" socat -u "ABSTRACT-CONNECT:$socket" STDOUT
    is_empty out
    expect 1 env "KVLANE_SCHEDULER=127.0.0.1:$port" KVLANE_WORKERS=2 KVLANE_RANK=1 allreduce
    has err 'it wants a token'
    expect 1 "${rank[@]}" RANK=0 allreduce
    has err 'another process is rank 0 of this job \(MASTER_PORT=29500\)'
    start "${rank[@]}" RANK=1 allreduce
    finish
    has_sums sums 2

    start "${as_nobody[@]}" socat -u /dev/null "ABSTRACT-LISTEN:$socket"
    expect 1 "${rank[@]}" RANK=1 allreduce
    has err 'another user holds the socket'
    finish
}

test_a_rank_that_waits_in_vain_says_why() {
    export PMI_SIZE=2 PMI_JOBID=7
    expect 1 env PMI_RANK=1 KVLANE_START_TIMEOUT=0.1 allreduce
    has err 'PMI_SIZE makes this one of 2 workers, but rank 0 .*PMI_JOBID=7.*KVLANE_RENDEZVOUS'
    start env PMI_RANK=0 KVLANE_STALL_WARNING=0.05 allreduce
    eventually logged 'missing worker 1.*the counts are from PMI_SIZE'
    start env PMI_RANK=1 allreduce
    finish
}

test_two_hosts_without_settings_fail_at_once_on_every_rank() {
    expect 1 srun -N 2 -n 3 allreduce
    [[ $(grep -c 'several hosts, which needs a token.*KVLANE_RENDEZVOUS' err) == 3 ]] || fail 'not all said why'
    expect 1 "${mpirun_on_both[@]}" allreduce
    has err 'several hosts.*KVLANE_RENDEZVOUS.*KVLANE_SCHEDULER'
}

test_two_hosts_need_only_a_shared_file() {
    export KVLANE_RENDEZVOUS=$PWD/meet KVLANE_LOG=info
    under SLURM_PROCID srun -N 2 -n 3
    has err 'tcp to lane 0 of server 1 \(host node2'
    under OMPI_COMM_WORLD_RANK "${mpirun_on_both[@]}"
    has err 'tcp to lane 0 of server 1 \(host node2'
}

test_two_hosts_need_only_a_token_and_under_mpirun_an_address() {
    mkdir -p .config/kvlane
    (umask 077; echo sesame >.config/kvlane/token)
    export HOME=$PWD
    under SLURM_PROCID srun -N 2 -n 3
    under SLURM_PROCID srun -N 2 -n 3 --distribution cyclic
    under OMPI_COMM_WORLD_RANK "${mpirun_on_both[@]}" -x KVLANE_SCHEDULER=node1:9091
}

reports_across_the_nodes() {
    rm -f kvlane-report.json
    expect 0 "$@" "$BUILD_DIR/bench/kvlane-bench" report --quick -o /dev/null \
        --json kvlane-report.json --skip={scaling,kernels,collectives}
    jq -r '.runs[0] | .hosts[].name, (.sizes[] | "\(.transport) \(.path)")' kvlane-report.json |
        sort -u >facts
    has_lines facts node1 node2 'shm within node1' 'tcp from node2 to node1'
}

test_the_benchmarks_report_needs_no_more() {
    export KVLANE_RENDEZVOUS=$PWD/meet
    reports_across_the_nodes srun --cpu-bind=none -N 2 -n 3
    reports_across_the_nodes "${mpirun_on_both[@]}"
}

test_a_batch_script_is_one_process_and_its_launchers_count() {
    printf '%s\n' '#!/bin/sh -e' allreduce 'srun allreduce' "${mpirun[*]} -n 2 allreduce" 'touch done' >script
    expect 0 sbatch -N 1 -n 3 --output sums script
    eventually test -e 'done'
    has_sums sums 1 3 2
}

test_the_variables_of_torchrun_outrank_those_of_slurm() {
    export KVLANE_TOKEN=sesame WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=node1 MASTER_PORT=29500
    start socat -u /dev/null TCP-LISTEN:29500
    expect 0 srun -N 2 -n 2 sh -c 'RANK=$((2 * SLURM_PROCID)) allreduce & RANK=$((2 * SLURM_PROCID + 1)) allreduce && wait $!'
    has_sums out 4
    expect 0 socat -u TCP:node1:29500 STDOUT # so it was held all along
    finish
}

test_a_job_that_is_spelt_out_ignores_its_launcher() {
    expect 0 srun -N 1 -n 2 kvlane run -n 3 -s 1 allreduce
    sed 's/^.*rank /rank /' out >sums
    has_sums sums 3 3
}

test_ranks_may_use_servers_of_their_own() {
    export KVLANE_SCHEDULER=localhost:9092 KVLANE_SERVERS=1
    start kvlane scheduler --workers 3
    start kvlane server --workers 3
    under OMPI_COMM_WORLD_RANK "${mpirun[@]}" -n 3
    finish
}

run_tests
