#!/bin/bash
# Names, interfaces, firewalls and mapped ports between two nodes, and jobs that other systems
# describe. The nodes have a second network, "fast", which also has IPv6.
set -uo pipefail
# shellcheck source=tests/clusters/jobs.sh
source "${SOURCE_DIR:?}/tests/clusters/jobs.sh"
enter_sandbox socat
connect_nodes fast 198.51.100
for number in 1 2; do
    on-node "node$number" ip address add "2001:db8::$number/64" dev fast nodad
    echo "2001:db8::$number node$number-six" >>/etc/hosts
done
readonly tensor_bytes=4000000

describe_job() {
    export KVLANE_SCHEDULER=$1 KVLANE_WORKERS=${2-1} KVLANE_SERVERS=${3-1}
    export KVLANE_TOKEN=sesame KVLANE_TRANSPORT=tcp KVLANE_LANES=1
}

# With the scheduler and the worker on node1, and the server, which gets the flags, on node2.
start_across() {
    start kvlane scheduler
    start on-node node2 kvlane server "$@"
    start allreduce
}

bytes_of() {
    awk -v name="$1:" '$1 == name { print $2 + $10 }' /proc/net/dev
}

# sums_by INTERFACE FLAG...: the tensor goes there and back by that interface.
sums_by() {
    local before
    before=$(bytes_of "$1")
    rm -f sums
    start_across "${@:2}"
    finish
    has_sums sums 1
    (($(bytes_of "$1") - before >= 2 * tensor_bytes)) || fail "the data didn't go by $1"
}

test_data_goes_by_the_interface_that_routes_to_the_scheduler() {
    describe_job node1:9001
    sums_by wire
    describe_job 198.51.100.1:9001
    sums_by fast
}

test_data_goes_by_the_interface_that_is_asked_for() {
    describe_job node1:9002
    DMLC_INTERFACE=$'fast\r' sums_by fast
}

test_a_worker_connects_from_its_interface() {
    local before
    describe_job node1:9003
    before=$(bytes_of fast)
    echo 0 | on-node node2 tee /proc/sys/net/ipv4/conf/{all,wire}/rp_filter
    echo 0 | tee /proc/sys/net/ipv4/conf/{all,fast}/rp_filter
    start kvlane scheduler
    start on-node node2 kvlane server
    start env KVLANE_INTERFACE=fast allreduce
    finish
    (($(bytes_of fast) - before >= tensor_bytes)) || fail "the reply didn't come by fast"
}

test_a_scheduler_with_no_address_takes_that_of_its_interface() {
    export KVLANE_RENDEZVOUS=meet KVLANE_WORKERS=2 KVLANE_INTERFACE=fast
    start env KVLANE_RANK=0 allreduce
    eventually test -e meet
    has meet '^198\.51\.100\.1:'
    start on-node node2 env KVLANE_RANK=1 allreduce
    finish
}

test_every_role_refuses_an_unknown_interface_and_lists_the_real_ones() {
    local command
    describe_job node1:9004
    for command in 'kvlane scheduler' 'kvlane server' allreduce; do
        # shellcheck disable=SC2086 # a command and its argument
        expect 1 env KVLANE_INTERFACE=ib0 $command
        has err '"ib0".*wire 192\.0\.2\.1, fast 198\.51\.100\.1'
    done
}

test_a_server_listens_on_an_advertised_address_of_its_own() {
    describe_job node1:9005
    sums_by fast --advertise 198.51.100.2
    sums_by fast --advertise node2-six
}

test_a_job_runs_on_ipv6() {
    export KVLANE_LOG=info
    describe_job '[2001:db8::1]:9006'
    sums_by fast
    describe_job node1-six:9006
    sums_by fast --interface fast
    [[ $(grep -c 'lane 0: .*\[2001:db8::2\]:' log) == 2 ]] || fail 'a lane listened on IPv4'
}

# Node1 may connect to these ports of node2 only. `ip rule` has no state, so 9007 may answer too.
firewall() {
    ip rule "$1" priority 10 ipproto tcp dport 7000-7009 lookup main
    ip rule "$1" priority 11 ipproto tcp sport 9007 lookup main
    ip rule "$1" priority 12 to 192.0.2.2 ipproto tcp prohibit
}

test_ports_get_a_job_through_a_firewall() {
    describe_job node1:9007
    firewall add
    trap 'firewall delete' EXIT
    start_across
    finish_with 1
    has log "server 0 \(host node2, pid [0-9]+\).*can't connect to 192\.0\.2\.2:[0-9]+"
    sums_by wire --ports 7000-7009 --lanes 10
    start_across --ports 7000-7009 --lanes 11
    finish_with 1
    has log 'no port of 7000-7009 is free for lane 10'
}

# The server listens where node1 can't reach it, as in a container, and one port leads there.
test_advertise_gets_a_job_through_a_mapped_port() {
    local inside=(--interface lo --ports 7100)
    describe_job node1:9008
    start_across "${inside[@]}" --advertise node2:17100
    finish_with 1
    has log "server 0 \(host node2, pid [0-9]+\).*can't connect to 192\.0\.2\.2:17100"
    start on-node node2 socat -d -d TCP-LISTEN:17100 TCP:127.0.0.1:7100
    eventually logged 'listening on'
    sums_by wire "${inside[@]}" --advertise node2:17100
}

# Runs a command on node1 with the /etc/hosts that Debian's installer writes.
readonly as_on_debian=(unshare --mount sh -c 'mount --bind /run/debian-hosts /etc/hosts && exec "$@"' sh)
sed 's/^192.0.2.1 /127.0.1.1 /' /etc/hosts >/run/debian-hosts

test_a_host_whose_own_name_means_loopback_serves_the_others() {
    describe_job node1:9009 2 0
    start "${as_on_debian[@]}" env DMLC_NODE_HOST=node1 allreduce
    start on-node node2 allreduce
    finish
    describe_job node1:9009
    start "${as_on_debian[@]}" kvlane scheduler
    start "${as_on_debian[@]}" kvlane server
    start on-node node2 allreduce
    finish
    describe_job node1:9009 2 0
    export KVLANE_RENDEZVOUS=meet
    start "${as_on_debian[@]}" env KVLANE_RANK=0 allreduce
    start on-node node2 env KVLANE_RANK=1 allreduce
    finish
    has_sums sums 2 1 2
}

# stays_on_loopback COMMAND...: which is the scheduler, at port 9010.
stays_on_loopback() {
    rm -f log
    start "$@" --stall-warning 0.05
    eventually logged "hasn't started"
    ss -Htln 'sport = 9010' >listeners
    has listeners ' 127\.0\.[01]\.1:9010 '
    kill "${started[@]}"
    finish_with 143
}

test_localhost_and_a_job_with_no_token_stay_on_loopback() {
    describe_job localhost:9010
    stays_on_loopback kvlane scheduler
    lacks log 'loopback only'
    describe_job node1:9010
    unset KVLANE_TOKEN
    stays_on_loopback "${as_on_debian[@]}" kvlane scheduler
    has log 'listens on loopback only.*127\.0\.1\.1.*give the job a token'
}

# The address stands for a Service's: it leads to node1, which doesn't have it.
test_dmlc_use_kubernetes_listens_behind_a_service() {
    export DMLC_PS_ROOT_URI=192.0.2.2 DMLC_PS_ROOT_PORT=9011 DMLC_NUM_WORKER=1 DMLC_NUM_SERVER=1
    export KVLANE_AUTH=off
    expect 1 kvlane scheduler
    has err 'wire 192\.0\.2\.1.*DMLC_USE_KUBERNETES=1'
    export DMLC_USE_KUBERNETES=1
    expect 1 env KVLANE_AUTH=on kvlane scheduler
    has err 'there is no token'
    start kvlane scheduler
    start on-node node2 env DMLC_PS_ROOT_URI=node1 kvlane server
    start on-node node2 env DMLC_PS_ROOT_URI=node1 allreduce
    finish
    has_sums sums 1
}

test_dmlc_role_joint_is_a_worker_and_a_server() {
    export DMLC_PS_ROOT_URI=node1 DMLC_PS_ROOT_PORT=9012 DMLC_NUM_WORKER=3 DMLC_NUM_SERVER=3
    export KVLANE_TOKEN=sesame DMLC_ROLE=joint
    start kvlane scheduler --log info
    start kvlane server
    start allreduce
    start on-node node2 allreduce
    eventually has_joined 4
    expect 1 allreduce
    has err 'has all of its 3 servers'
    start env DMLC_ROLE=worker allreduce
    finish
    has_sums sums 3
    has log 'started: workers=3, servers=3'
}

# task NODE TYPE INDEX COMMAND...
task() {
    start on-node "$1" env "TF_CONFIG={\"cluster\": {$cluster}, \"task\": {\"type\": \"$2\", \"index\": $3}}" "${@:4}"
}

test_tf_config_and_its_flags_give_one_cluster() {
    local cluster='"ps": ["node2:2222", "node1:2222"], "chief": ["node1:2223"], "worker": ["node2:2223"], "evaluator": ["node1:2224"]'
    task node1 chief 0 allreduce
    task node2 ps 0 kvlane server
    finish_with 1
    [[ $(grep -c 'there is no token' log) == 2 ]] || fail 'not both said why'

    export KVLANE_TOKEN=sesame
    task node1 evaluator 0 allreduce
    finish
    task node1 chief 0 allreduce
    task node2 worker 0 allreduce
    task node2 ps 0 kvlane server
    start kvlane server --job_name ps --task_index=1 --ps-hosts node2:2222,node1:2222 \
        --worker-hosts node1:2223,node2:2223
    finish
    has_sums sums 1 2
}

test_tf_config_with_no_ps_is_a_joint_job() {
    local cluster='"worker": ["node2:2225", "node1:2225"]'
    export KVLANE_TOKEN=sesame
    task node2 worker 0 allreduce
    task node1 worker 1 allreduce
    finish
    has_sums sums 2
}

run_tests
