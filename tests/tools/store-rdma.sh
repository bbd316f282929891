#!/bin/bash
# A store on an RDMA device. Usage: store-rdma.sh KVLANE COUNTING_VISITOR
set -u
# shellcheck source=tests/tools/store-support.sh
source "$(dirname "${BASH_SOURCE[0]}")/store-support.sh"
hang_limit=200
export KVL_STORE_TRANSPORT=rdma KVL_STORE_SPIN_US=0

# Kills a writer and a reader that never pause.
kill_busy_clients() {
    local writer
    rm -f put got
    start put "$visitor" keep-putting busy 2M
    writer=$!
    eventually test -s put
    start got "$visitor" follow busy 2M 1 1M
    eventually test -s got
    kill -KILL "$writer" $!
    jobs_end_with 137 "$writer" $!
    expect 0 "$visitor" follow busy 2M "$(wc -l <put)" 1
    eventually shows '.workers == 0 and .objects.held_bytes == .objects.bytes'
}

test_readers_fetch_by_themselves_and_may_die() {
    start_store --listen "$SOFT_ROCE_ADDRESS" --lanes 2 --checkpoint saved --save-every 1
    expect 0 "$visitor" put small 100 put large 4M check small 100 check large 4M
    has err '^READ 4 MiB, WRITE 0 MiB$' # by the client, so the store moved none of it
    kill_busy_clients
    stop_store
}

test_objects_may_exceed_the_limit_on_locked_memory() {
    printf '#!/bin/bash\nulimit -l 8192\nexec setpriv --bounding-set -ipc_lock %q "$@"\n' "$kvlane" >limited
    chmod +x limited
    kvlane=$PWD/limited start_store --listen "$SOFT_ROCE_ADDRESS" --lanes 1
    expect 0 "$visitor" put large 5M check large 5M
    has log 'objects may have half of the 8 MiB'
    lacks log 'refused to register' # its pool, which no link needed at the start
    kill_busy_clients
    stop_store
}

run_tests
