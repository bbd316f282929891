#!/bin/bash
# examples/kubernetes/job.yaml, with no Kubernetes: each pod is a network namespace on one bridge,
# and has the manifest's variables and no others.
set -uo pipefail
# shellcheck source=tests/clusters/jobs.sh
source "${SOURCE_DIR:?}/tests/clusters/jobs.sh"
enter_sandbox yaml
readonly manifest=$SOURCE_DIR/examples/kubernetes/job.yaml pods=(0 1 2 3)

ip link add pods up type bridge
for pod in "${pods[@]}"; do
    ip netns add "pod$pod"
    ip link add "pod$pod" up master pods type veth peer name eth0 netns "pod$pod"
    printf '%s\n' "address add 203.0.113.1$pod/24 dev eth0" 'link set eth0 up' 'link set lo up' |
        ip -netns "pod$pod" -batch -
done

start_pod() {
    local words
    mapfile -t words <"$1.argv"
    start ip netns exec "pod$1" env -i "PATH=$PATH" "${words[@]}"
}

publish_names() {
    local pod
    cp /etc/hosts hosts
    trap 'cp hosts /etc/hosts' EXIT
    for pod in "${pods[@]}"; do
        echo "203.0.113.1$pod $(<"$pod.name")"
    done >>/etc/hosts
}

all_lack_the_name() {
    [[ $(grep -cs "can't look up \"$(<0.name)\"" log) == "${#pods[@]}" ]]
}

test_the_job_runs_with_names_that_resolve_late() {
    local pod
    # The command at the top of the manifest, short of kubectl.
    cp "$manifest" .
    sed -n 's/^# *\(sed .*\) | kubectl apply -f -$/\1/p' job.yaml | sh >filled.yaml
    expect 0 /usr/bin/python3 "$clusters_dir/pods.py" filled.yaml
    for pod in "${pods[@]}"; do
        start_pod "$pod"
    done
    eventually all_lack_the_name
    publish_names
    finish
    has_sums sums 4
    has log 'started: workers=4, servers=4'
}

test_with_the_secret_left_empty_it_refuses_to_start() {
    expect 0 /usr/bin/python3 "$clusters_dir/pods.py" "$manifest"
    publish_names
    start_pod 0
    finish_with 1
    has log 'there is no token'
}

run_tests
