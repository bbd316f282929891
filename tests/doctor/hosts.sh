#!/bin/bash
# kvlane doctor -H, over real ssh to hosts in namespaces of our own. Usage: hosts.sh KVLANE
set -uo pipefail
# shellcheck source=tests/doctor/support.sh
source "$(dirname "$0")/support.sh"
# shellcheck source=tests/launch/test-hosts.sh
source "$(dirname "$0")/../launch/test-hosts.sh"
needs jq nft
enter_test_hosts "$@"

kvlane=$(realpath "$1")
readonly kvlane doctor=("$kvlane" doctor -H hosts --timeout 30)
# For tests that wait for a time-out. It must still do for the steps that work, on a busy machine.
readonly hasty_doctor=("$kvlane" doctor -H hosts --timeout 4)

list_hosts() {
    printf '%s\n' "$@" >hosts
}

# firewall HOST RULE...: for what comes in, until the test ends.
firewall() {
    local rule
    trap 'for host in "${test_hosts[@]}"; do on_host "$host" nft flush ruleset; done' EXIT
    on_host "$1" nft 'add table inet wall; add chain inet wall in { type filter hook input priority 0; }'
    for rule in "${@:2}"; do
        on_host "$1" nft "add rule inet wall in $rule" || fail "nft refused: $rule"
    done
}

no_agent_is_left() {
    ! grep -qa -e '--agen[t]' /proc/[0-9]*/cmdline 2>/dev/null
}

test_healthy_hosts_and_every_pair_pass() {
    list_hosts node-a train@node-b:2222 node-c
    examine 0 "${doctor[@]}"
    is_empty err
    finds '^node-a ok network: eth0 10.77.0.11'
    finds '^train@node-b:2222 ok ssh: '
    finds '^node-c ok transfer: shm'
    finds '^all ok pair: tcp: 6 of 6 '
    finds '^all ok scheduler: 3 hosts can reach this machine at 10.77.0.1 '
    eventually no_agent_is_left
}

test_ipv6_and_the_text_form() {
    list_hosts fd77::11 fd77::12
    expect 0 "${doctor[@]}"
    has out '^Between the hosts:$'
    has out '^  ok +pair +tcp: 2 of 2 '
}

# Three faults in one run, since each costs a time-out.
test_blocked_paths_are_named_and_the_others_pass() {
    list_hosts node-a node-b node-c
    firewall node-b 'ip saddr 10.77.0.11 tcp flags == syn drop'
    firewall node-a 'ip saddr 10.77.0.13 tcp flags == syn reject with tcp reset'
    firewall node-c 'ip saddr 10.77.0.12 meta length > 1400 ct direction original drop'
    examine 1 "${hasty_doctor[@]}"
    finds "node-a can't reach node-b at 10.77.0.12 over tcp: .*10.77.0.12:[0-9]+: .*timed out => .*firewall of node-b"
    finds "node-c can't reach node-a at 10.77.0.11 over tcp: .*refused"
    finds "node-b can't reach node-c at 10.77.0.13 over tcp: .* => .*MTU"
    finds '^all ok pair: tcp: 3 of 6 '
    jq -r '.findings[] | select(.from) | [.from, .to, .address, .link] | join(" ")' out >pairs
    has_lines pairs 'node-a node-b 10.77.0.12 tcp' 'node-c node-a 10.77.0.11 tcp' \
        'node-b node-c 10.77.0.13 tcp'
}

test_the_ports_option_gets_through_a_firewall() {
    local host
    list_hosts "${test_hosts[@]}"
    for host in "${test_hosts[@]}"; do
        firewall "$host" 'iif eth0 tcp flags == syn tcp dport != { 22, 7000-7001 } reject with tcp reset'
    done
    examine 1 "${doctor[@]}"
    [[ $(grep -c 'failure pair' findings) == 6 ]] || fail 'the firewall let some through'
    examine 0 "${doctor[@]}" --ports 7000-7001
    finds '^all ok pair: tcp: 6 of 6 '
}

test_a_host_that_cannot_reach_the_schedulers_machine_is_named() {
    list_hosts node-a node-b
    trap 'nft flush ruleset' EXIT
    nft 'add table inet wall; add chain inet wall in { type filter hook input priority 0; }
        add rule inet wall in ip saddr 10.77.0.12 tcp flags == syn tcp dport != 9091 reject with tcp reset'
    examine 1 "${doctor[@]}" --transport shm
    finds "^all failure scheduler: node-b can't reach this machine.* 10.77.0.1:[0-9]+: .* => .*--scheduler"
    lacks findings 'failure scheduler: node-a'
    examine 0 "${doctor[@]}" --transport shm --scheduler head:9091
}

# More than one batch holds, and one of them is known only by loopback.
test_ten_hosts() {
    list_hosts {,train@}node-{a,b,c} node-{a,b,c}:2222 localhost
    examine 0 nsenter --target "$(<"$hosts_state/node-a.pid")" --net "${doctor[@]}" --transport tcp
    finds '^all ok pair: tcp: 90 of 90 '
}

test_hosts_that_cannot_be_reached_are_named_and_the_rest_go_on() {
    list_hosts node-a locked@node-b node-b:2323 no-such-name node-c
    examine 1 "${doctor[@]}"
    finds '^locked@node-b failure ssh: .*Permission denied.* => .*ssh-copy-id'
    finds '^node-b:2323 failure ssh: .*refused.* => .*sshd runs'
    finds '^no-such-name failure ssh: .* => check its name'
    finds '^all ok pair: tcp: 2 of 2 '
}

test_another_version_and_a_missing_executable() {
    list_hosts node-a node-b node-c
    cp "$kvlane" "$host_disk/kvlane"
    on_host node-a cp "$kvlane" "$host_disk/kvlane"
    printf '#!/bin/sh\necho kvlane 0.0.1\n' >old
    on_host node-b install old "$host_disk/kvlane"
    PATH=/usr/bin:/bin examine 1 "$host_disk/kvlane" "${doctor[@]:1}"
    finds '^node-a ok transfer: tcp'
    finds '^node-b failure version: it has kvlane 0.0.1, and this is kvlane .* => install one'
    finds "^node-c failure version: kvlane isn't installed there"
}

test_tokens_are_compared_and_never_shown() {
    local host
    list_hosts "${test_hosts[@]}"
    echo first-secret >token
    for host in "${test_hosts[@]}"; do
        on_host "$host" install -m 600 token "$host_disk/token"
    done
    examine 0 "${doctor[@]}" --transport shm --token-file "$host_disk/token"
    finds '^all ok token: 3 hosts have the same'
    echo second-secret >token
    on_host node-b install -m 600 token "$host_disk/token"
    examine 0 "${doctor[@]}" --transport shm --token-file "$host_disk/token"
    finds '^all warning token: .* of node-a, node-c is missing or different on node-b'
    lacks out '-secret|[0-9a-f]{32}'
}

# has_trial_server HOST: whether something listens there besides sshd.
has_trial_server() {
    [[ $(on_host "$1" ss -Hltn 'src 10.77.0.0/24') ]]
}

start_doctor_and_await_its_pairs() {
    list_hosts node-a node-b
    firewall node-b 'ip saddr 10.77.0.11 tcp flags == syn drop'
    "$@" >out 2>err &
    eventually has_trial_server node-b
}

test_a_host_that_falls_silent_does_not_hang_it() {
    start_doctor_and_await_its_pairs "${hasty_doctor[@]}"
    firewall node-a 'ip saddr 10.77.0.1 drop'
    on_host node-a ip route add blackhole 10.77.0.1
    wait $!
    local status=$?
    on_host node-a ip route delete blackhole 10.77.0.1
    on_host node-a nft flush ruleset
    ((status == 1)) || fail "status $status"
    has out '^  failure ssh +it stopped answering'
    eventually no_agent_is_left
}

test_nothing_outlives_a_doctor_that_is_killed() {
    start_doctor_and_await_its_pairs "$kvlane" doctor -H hosts --timeout 600
    no_agent_is_left && fail 'no agent is seen'
    kill -KILL $!
    eventually no_agent_is_left
}

run_tests
