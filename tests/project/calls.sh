#!/bin/bash
# Calls between the modules of a folder go one way. A module is a .c file with its header, and a
# call through a function pointer is a declared callback, which doesn't count.
set -uo pipefail
# shellcheck source=tests/tools/tap.sh
source "${SOURCE_DIR:?}/tests/tools/tap.sh"

# list_calls FOLDER: writes "caller callee" for its modules to `calls`, from GCC's call graphs.
list_calls() {
    local file
    for file in "$1"/*.c; do
        expect 0 gcc -std=c11 -D_GNU_SOURCE -O0 -fcallgraph-info -I"$SOURCE_DIR/include" \
            -I"${1%/*}" -S "$file" -o "$(basename "$file" .c).s"
    done
    awk -F '"' -v folder="$1/" '
        function module(place) {
            sub(/.*\\n/, "", place)
            sub(/\.[ch]:[0-9]+:[0-9]+$/, "", place)
            return index(place, folder) == 1 ? substr(place, length(folder) + 1) : ""
        }
        /^node:/ && !/ellipse/ { home[$2] = module($4) }
        /^edge:/ { edges[$2, $4] }
        END {
            for (edge in edges) {
                split(edge, ends, SUBSEP)
                from = home[ends[1]]; to = home[ends[2]]
                if (from != "" && to != "" && from != to) print from, to
            }
        }' ./*.ci | sort -u >calls
    has calls .
}

has_no_cycle() {
    list_calls "$SOURCE_DIR/lib/$1"
    tsort calls >order 2>cycle || fail "in lib/$1, $(tr '\n' ' ' <cycle)"
}

test_the_engine_has_no_cycle() { has_no_cycle engine; }
test_the_stores_have_no_cycle() { has_no_cycle store; }
test_the_server_has_no_cycle() { has_no_cycle server; }
test_the_requests_have_no_cycle() { has_no_cycle request; }
test_the_device_code_has_no_cycle() { has_no_cycle device; }
test_the_collectives_have_no_cycle() { has_no_cycle collective; }
test_the_worker_has_no_cycle() { has_no_cycle worker; }

test_a_cycle_through_an_inline_function_is_found() {
    mkdir part
    echo 'void b(void); static inline void a(void) { b(); }' >part/a.h
    printf '#include "part/a.h"\nvoid b(void) { a(); }\n' >part/b.c
    list_calls "$PWD/part"
    has_lines calls 'a b' 'b a'
    expect 1 tsort calls
}

# The parts of a server are joined only by pipeline.c.
test_the_servers_parts_know_nothing_of_each_other() {
    local lib=$SOURCE_DIR/lib
    cat "$lib"/engine/*.[ch] >engine.txt
    lacks engine.txt '#include "(store|server|checkpoint|wire)/'
    cat "$lib"/server/{ordering,turn,round,sequencer}.[ch] "$lib/server/stripe.h" >ordering.txt
    lacks ordering.txt '#include "(link|engine|server/peer)|kvi_link_|peer->|participant'
    cat "$lib"/server/peer.[ch] >peers
    lacks peers '#include "(store|server/(stripe|ordering|turn))|stripe->|store->'
}

run_tests
