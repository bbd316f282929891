#!/bin/bash
# kvlane-bench report. Usage: report.sh KVLANE KVLANE_BENCH FAULTY_BENCH BINDIR DATADIR
# shellcheck disable=SC2016 # jq expands its own variables
set -u
# shellcheck source=tests/tools/tap.sh
source "$(dirname "${BASH_SOURCE[0]}")/tap.sh"
kvlane=$(realpath "$1") bench=$(realpath "$2") faulty_bench=$(realpath "$3") bindir=$4 datadir=$5
# Its figures are made up, and round.
saved=$(realpath "$(dirname "${BASH_SOURCE[0]}")/report.json")

readonly only_sizes=(--quick --transport tcp --skip scaling --skip kernels)
readonly nothing=(--quick --skip sizes --skip scaling --skip kernels)

# holds FILTER: is true of the first run in kvlane-report.json.
holds() {
    jq -e ".runs[0] | $1" kvlane-report.json >/dev/null || fail "not true: $1"
}

# read_page [FILE]: it must be well-formed and refer to nothing else. Its words go to `words`.
read_page() {
    python3 - "${1:-kvlane-report.html}" >words <<'END' || fail 'a bad page'
import re, sys
from xml.etree import ElementTree

root = ElementTree.parse(sys.argv[1]).getroot()
for element in root.iter():
    assert not element.tag.endswith(("script", "img", "link")), element.tag
    for name, value in element.attrib.items():
        assert name != "src" and not name.startswith("on"), name
        assert name != "href" or value.startswith("#"), value
        assert not re.search(r"\b(nan|inf)\b", value), value
print(" ".join(" ".join(root.itertext()).split()))
END
}

# draw STATUS FILTER [FLAG]...: draws the saved run, as the filter leaves it.
draw() {
    jq ".runs[0] |= ($2)" "$saved" >changed.json
    expect "$1" "$bench" report --from changed.json "${@:3}"
}

test_a_quick_run_has_every_part_and_can_be_drawn_again() {
    expect 0 "$bench" report --quick --plot plot.svg
    has err '^\[ *1/[0-9]+, .*\] pushpull over shm$'
    holds '[.sizes[] | select(.size == 8 and .transport != "rdma") | .transport + " " + .op] ==
        ["shm pushpull", "shm push", "shm pull", "tcp pushpull", "tcp push", "tcp pull"]'
    holds '[.workers[] | select(.transport == "tcp").workers] == [1, 2]'
    holds '[.lanes[] | select(.transport == "shm").lanes] == [1, 2]'
    holds '[.kernels[] | select(.isa == "portable").dtype] | unique | length == 8'
    holds '.hosts[0].isa as $best | any(.kernels[]; .isa == $best)'
    holds 'any(.sizes[]; .transport == "rdma") != any(.omissions[]; .what == "rdma")'
    holds ".hosts[0] | .cpus > 0 and (.versions.kernel | contains(\"$(uname -r)\"))"
    holds '.failures == [] and .job == []'
    read_page plot.svg
    read_page
    has words 'a quick run.*Scaling with workers.*Scaling with lanes.*Summing kernels.*Machines'
    expect 0 "$bench" report --from kvlane-report.json -o again.html
    read_page again.html
    has words 'pushpull: bandwidth'
    [[ ! -e again.json ]] || fail 'it wrote JSON unasked'
}

test_inside_a_job_it_measures_that_job_too_and_keeps_the_token_out() {
    expect 0 "$kvlane" run -n 3 -s 2 sh -c 'printenv KVLANE_TOKEN >token; exec "$@"' sh \
        "$bench" report "${only_sizes[@]}"
    [[ $(grep -c wrote err) == 2 ]] || fail 'more than worker 0 wrote'
    holds '.job | length > 0 and all(.workers == 3 and .servers == 2 and .verified)'
    holds '.sizes | length > 0 and all(.workers == 2 and .transport == "tcp")'
    holds '(.hosts | length) == 1 and any(.omissions[]; .what == "shm")'
    ! grep -qFf token kvlane-report.* || fail 'the token is in the report'
}

test_wrong_data_shows_on_the_page_and_in_the_status() {
    FAULT=flip expect 1 "$faulty_bench" report "${only_sizes[@]}"
    has err 'measurements failed or gave wrong data'
    holds '(.sizes | length > 0 and all(.verified | not)) and (.failures | length) == 3'
    read_page
    has words 'Some measurements failed.*pushpull over tcp:.*✗ wrong data'
}

# install_peers SCRIPT: makes an installation in which that stands for the peers' program.
install_peers() {
    [[ $bindir$datadir != /* && $datadir != /* ]] || skip "the installation can't be moved"
    install -D "$bench" "root/$bindir/kvlane-bench"
    install -D <(printf '#!/bin/sh\n%s\n' "$1") "root/$datadir/kvlane/peers/compare"
}

test_an_installed_copy_runs_its_peers() {
    jq -c '.runs[0].comparisons[], {kind: "versions", "Open MPI": "9.9"}' "$saved" >lines
    install_peers 'echo "$@" >arguments; cat lines'
    expect 0 "root/$bindir/kvlane-bench" report --peers "${nothing[@]}"
    has_lines arguments "--bench $(pwd -P)/root/$bindir/kvlane-bench --json --quick"
    holds '(.comparisons | length) == 3 and .peer_versions == {"Open MPI": "9.9"}'

    expect 0 "root/$bindir/kvlane-bench" report --only mpi-shm --only gloo
    has_lines arguments "--bench $(pwd -P)/root/$bindir/kvlane-bench --json mpi-shm gloo"
    holds '(.comparisons | length) == 3 and .sizes + .workers + .kernels == []'

    install_peers 'head -n 1 lines; echo nonsense; echo it broke >&2; exit 3'
    expect 1 "root/$bindir/kvlane-bench" report --peers "${nothing[@]}"
    holds '(.comparisons | length) == 1 and (.failures | length) == 2'
    holds '.failures[0].reason == "exit status 3, after it broke"'

    rm "root/$datadir/kvlane/peers/compare"
    expect 1 "root/$bindir/kvlane-bench" report --peers
    has err 'peers needs .*/compare'
}

test_the_page_shows_the_saved_figures() {
    draw 0 .
    read_page
    has words 'loses 1 of 2 comparisons, and meets 1 of 2 targets'
    has words '1.00 ms 4.00 ms 4.0*× .* 2× ✓ met'
    has words '▼ lost 0.50× 0.6× ✗ missed .* not run: no PyTorch'
    has words '8 B 2.00 µs 5.00 µs 16.0 MB/s 1 MiB 200 µs 300 µs 20.0 GB/s'
    has words 'f32 30.0 GB/s 0.75'
    has words 'mlx5_0 port 1: RoCE, 100 Gb/s, MTU 4096'
    has words 'Not measured tcp: no cable'
    lacks words 'emulated (come|at)|failed'
    lacks words busy
    draw 0 '.hosts[0].load = 7'
    read_page
    has words 'node0 was already busy'
    draw 1 '.comparisons[2].failed = true'
    draw 1 '.kernels[0].verified = false'
}

test_runs_merge_and_emulated_figures_are_marked() {
    draw 0 '.sizes[] += {transport: "rdma", emulated: true}' --from "$saved" --plot plot.svg \
        --json kvlane-report.json
    [[ $(jq '.runs | length' kvlane-report.json) == 2 ]] || fail 'the JSON lacks a run'
    read_page
    has words 'rdma, run 1 emulated .*rdma, run 1 at 8 B: 2.00 µs \(emulated\)'
    lacks words 'shm, run 2 emulated'
    read_page plot.svg
    has words 'rdma \(emulated\): 2.00 µs at 8 B, 20.0 GB/s at 1 MiB.* shm: 2.00'
}

test_text_stays_text() {
    draw 0 '"</style><script>\"&\u0001\uffff" as $text | .started = $text |
        (.options, .peer_versions, .hosts[0].versions) = {($text): $text} |
        (.hosts[0] | .name, .cpu, .isa, .rdma[0].device, .interfaces[0].name) = $text |
        (.sizes[].path, (.omissions[0] | .what, .reason)) = $text |
        (.comparisons[] | .link, .work, .peer, .peer_settings) = $text |
        .comparisons[2].skipped = $text | .hosts += .hosts' --plot plot.svg
    read_page
    has words '</style><script>"&'
    read_page plot.svg
    has words '</style><script>"&'
}

test_extreme_figures_can_be_drawn() {
    draw 0 '(.sizes[0], .comparisons[0], .kernels[0] | .[] | numbers) = 1e-9 |
        (.sizes[1], .comparisons[1], .workers[0] | .[] | numbers) = 1e15'
    read_page
    draw 0 '(.[] | arrays) = []'
    read_page
    draw 1 '.sizes = []' --plot plot.svg
    has err 'no pushpull figures for plot.svg'
}

test_bad_files_are_refused_by_name() {
    local filter message
    while IFS=: read -r filter message; do
        draw 1 "$filter"
        has err "changed.json: runs\[0\]$message"
    done <<'END'
.sizes[1].median_us = 0:.sizes\[1\].median_us must be a number from
.sizes[0].size = "8":.sizes\[0\].size must be a number
.sizes[0].transport = "shm tcp":.sizes\[0\].transport must be one of rdma shm
del(.kernels[0].verified):.kernels\[0\].verified is missing
del(.comparisons[0].ratio):.comparisons\[0\].ratio is missing
.hosts[0].versions.kernel = 6:.hosts\[0\].versions must be an object of
.hosts[0].numa = [1]:.hosts\[0\].numa\[0\] must be an object
END
    head -c 200 "$saved" >cut.json
    expect 1 "$bench" report --from cut.json
    has err "cut.json: line [0-9]+ isn't JSON"
    jq '.version = 2' "$saved" >newer.json
    expect 1 "$bench" report --from newer.json
    has err "its version isn't the number 1"
    [[ ! -e kvlane-report.html ]] || fail 'it wrote a page'
}

test_bad_flags_are_refused_before_anything_is_measured() {
    refuses 'must be sizes, scaling or kernels' "$bench" report --skip all
    refuses 'measures nothing' "$bench" report --from "$saved" --peers
    cp "$saved" run.json
    refuses 'would be overwritten' "$bench" report --from run.json --json ./run.json
    expect 1 "$bench" report -o missing/page.html
    has err "can't write missing/page"
    lacks err pushpull
}

run_tests
