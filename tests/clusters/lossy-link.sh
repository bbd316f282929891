#!/bin/bash
# kvlane-bench links with a server on each of two networks, one of which loses packets.
set -uo pipefail
# shellcheck source=tests/clusters/jobs.sh
source "${SOURCE_DIR:?}/tests/clusters/jobs.sh"
PATH=$PATH:/usr/sbin:/sbin
type -P nft >/dev/null || skip_all 'nft is not installed'
# shellcheck disable=SC2119 # it needs no packages
enter_sandbox
connect_nodes lossy 198.51.100
for node in node1 node2; do
    on-node "$node" ip link set lossy mtu 9000
done

# loses_packets NODE: every 25th large one that comes to it.
loses_packets() {
    on-node "$1" nft -f - <<END || skip 'this kernel lacks nftables'
table inet loss {
    chain input {
        type filter hook input priority 0
        iifname lossy meta length > 1000 numgen inc mod 25 == 0 drop
    }
}
END
}

# loss_shows_at LOSING_NODE END: that end has to send again what the node loses.
loss_shows_at() {
    export KVLANE_SCHEDULER=node1:9001 KVLANE_WORKERS=1 KVLANE_SERVERS=2
    export KVLANE_TOKEN=sesame KVLANE_TRANSPORT=tcp KVLANE_LANES=1
    loses_packets "$1"
    start kvlane scheduler
    start on-node node2 kvlane server --rank 0 --interface wire
    start on-node node2 kvlane server --rank 1 --interface lossy
    start "$BUILD_DIR/bench/kvlane-bench" links --milliseconds 1 --json
    finish
    on-node "$1" nft delete table inet loss
    python3 - "$2" <<'END' || fail "not the expected pairs: $(cat sums)"
import json, sys

clean, lossy = map(json.loads, open("sums"))
for pair, device, mtu in (clean, "wire", 1500), (lossy, "lossy", 9000):
    assert pair["verified"]
    for end, host in (pair["worker_end"], "node1"), (pair["lane_end"], "node2"):
        assert (end["host"], end["device"], end["mtu"]) == (host, device, mtu)
        assert end["megabits_per_second"] == 10000  # what veth claims
    assert abs(pair["write_line_rate_share"] * 10 / pair["write_gigabits_per_second"] - 1) < 1e-6
# A round is at least 128 packets. No count has an upper bound: a busy host resends without loss.
assert lossy[sys.argv[1]]["retries"] >= 128 // 25
END
}

test_loss_on_the_way_up_shows_at_the_worker() {
    loss_shows_at node2 worker_end
}

test_loss_on_the_way_down_shows_at_the_lane() {
    loss_shows_at node1 lane_end
}

run_tests
