#!/bin/bash
# The example of collectives. Usage: kmeans.sh KVLANE KMEANS
set -u
# shellcheck source=tests/tools/tap.sh
source "$(dirname "${BASH_SOURCE[0]}")/../tools/tap.sh"
kvlane=$(realpath "$1") kmeans=$(realpath "$2")

has_found_the_clusters() {
    has out 'the centres are (9\.9|10\.0)[0-9]+, (19\.9|20\.0)[0-9]+ and (29\.9|30\.0)[0-9]+$'
}

centres() {
    sed 's/.*the centres are //' out | sort -u
}

test_all_workers_find_the_same_centres_on_every_link() {
    local alone reference
    expect 0 "$kmeans"
    has_found_the_clusters
    alone=$(centres)

    expect 0 "$kvlane" run -n 3 --transport shm "$kmeans"
    has_found_the_clusters
    reference=$(centres)
    [[ $reference != *$'\n'* ]] || fail 'the workers differ'
    [[ $reference != "$alone" ]] || fail "the other workers' points didn't count"

    expect 0 "$kvlane" run -n 3 --transport tcp "$kmeans"
    [[ $(centres) == "$reference" ]] || fail 'the links differ'
}

run_tests
