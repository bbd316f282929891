#!/bin/bash
# Hosts files and flags, as --dry-run reads them. No host is contacted.
# shellcheck disable=SC2016 # what a shell would expand must stay as it is
set -u
# shellcheck source=tests/launch/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"

# places ESCAPED_TEXT HOST...: the workers go there, in that order.
places() {
    printf '%b' "$1" >hosts
    run 0 -n $(($# - 1)) -s 0 -H hosts --dry-run true
    diff <(sed -nE 's/^\[worker [0-9]+ on ([^ ]+)\] .*/\1/p' out) <(printf '%s\n' "${@:2}") ||
        fail "misread: $1"
}

# rejects ESCAPED_LINE EXTENDED_REGEX
rejects() {
    printf 'good\r\n%b\n' "$1" >hosts
    refuses "hosts, line 2: .*$2" "$kvlane" run -n 1 -H hosts --dry-run true
}

test_files_read_the_same_however_they_were_saved() {
    local text
    for text in 'a\nb\nc\n' 'a\r\nb\r\nc' 'a\rb\rc\r' '\xef\xbb\xbf# r\xc3\xa4ck\n\n a # x\n\tb\n\nc \n\n' \
        'a, b,c,\n' '\xc2\xa0a\xc2\xa0\nb\n\xef\xbb\xbfc'; do
        places "$text" a b c a
    done
}

# UTF-16 in both orders and with no mark, Latin-1, a cut character, a surrogate and a long form.
test_a_file_that_is_not_utf8_is_refused_by_name() {
    local text remedy='is not UTF-8 text, at line'
    unset SLURM_JOB_NODELIST
    for text in '\xff\xfea\0\n\0' '\xfe\xff\0a\0\n' 'a\0\n\0' 'a # r\xe4ck\n' 'a # \xe2\x82' \
        'a # \xed\xa0\x80\n' 'a # \xc0\xaf\n'; do
        printf '%b' "$text" >saved
        refuses "hosts file saved $remedy 1: save it as UTF-8" "$kvlane" run -n 1 -H saved --dry-run true
    done
    printf 'a 1 # \xe2\x82\xac\r\nb 1\rc 1 # \xff\n' >saved
    PE_HOSTFILE=saved refuses "saved $remedy 3: " "$kvlane" run -n 1 --launcher sge --dry-run true
    printf 's\xe9cret\n' >saved
    KVLANE_TOKEN_FILE=saved expect 1 "$kvlane" server --workers 1 --servers 1 \
        --rendezvous "$PWD/absent" --start-timeout 1
    has err "token file saved $remedy 1: "
}

test_a_hosts_file_may_be_a_pipe_whose_writer_comes_late() {
    mkfifo hosts
    { sleep 0.2 && timeout "$hang_limit" sh -c 'echo a >hosts'; } &
    run 0 -n 1 -s 0 -H hosts --dry-run true
    has out '^\[worker 0 on a\] '
}

test_users_and_ports() {
    places 'a:2222\nme@b\nme@c:22\nd 2223\nme@corp.example@e' a:2222 me@b me@c:22 d:2223 me@corp.example@e
    has out '^# start: ssh .* -p22 -lme -- c$'
    places '2001:db8::1\n[2001:db8::2]:2222\nme@[::1]\n::2 2223' \
        2001:db8::1 '[2001:db8::2]:2222' me@::1 '[::2]:2223'
}

test_slots_and_repeats_give_shares() {
    places 'a slots=2\nb slots=1 max_slots=4' a b a a b a
    places 'a SLOTS = 2\nb' a b a a b a
    places 'a max-slots=2\nb' a b a a b a
    places 'a\nA\nb' a b a a b a
}

test_ranges() {
    places 'n-[08-10]' n-08 n-09 n-10 n-08
    places 'me@r[1-2]n[1,9-10]:2222,x' me@r{1,2}n{1,9,10}:2222 x
}

test_a_number_is_never_guessed_at() {
    local count
    for count in 4 22 32 64 256 2048; do
        rejects "a:$count" "write 'a slots=$count' or 'a port=$count'"
        rejects "a $count" "write 'a slots=$count' or 'a port=$count'"
    done
    rejects 'me@a:32' "write 'me@a slots=32' or 'me@a port=32'"
    rejects '[::1]:32' "write '::1 slots=32'"
    rejects 'n[1-2]:32 max_slots=64' "write 'n1 slots=32'"
    rejects 'a port=2222 4' 'write slots=4'
    for count in 4 a,4 'a, 2222' '4 slots=2' '[1-2]' me@4; do
        rejects "$count" "could be a count, ssh's port or a host; write 'HOST slots=[0-9]+'"
    done
    for count in 10.0.7 10.0.0.010 '10.0.0.[08-09]' 10.0.0.256 0x7f000001 4.0; do
        rejects "$count" "isn't a whole address"
    done
    rejects '2001:db8::1:2222' "write '.2001:db8::1.:2222' if it does, or '.2001:db8::1:2222.'"
    places '[2001:db8::1:2222]\n10.0.0.7\n4a\n2001:db8::1:a' '[2001:db8::1:2222]' 10.0.0.7 4a 2001:db8::1:a
    printf 'a port=32\nb:64 slots=2\nc PORT = 4\n' >hosts
    run 0 -n 4 -s 0 -H hosts --dry-run true
    has_lines <(grep -oE -- '-p[0-9]+ -- .*' out) '-p32 -- a' '-p64 -- b' '-p4 -- c'
    has out '^\[worker 3 on b port=64\]'
}

test_bad_lines_are_named() {
    rejects 'a:22x' "'a:22x' isn't HOST"
    rejects 'a:65536' 'port up to 65535'
    rejects 'a:2222 2223' 'second port'
    rejects 'a b' 'one host'
    rejects '-oProxyCommand=x' 'dash'
    rejects 'me@-x' 'dash'
    rejects '[-x]' 'range'
    rejects '-me@a' 'dash'
    rejects '@a' 'user name'
    rejects '$(x)@a' 'user name'
    rejects 'a;x' "isn't HOST"
    rejects 'fe80::1%`x`' "isn't HOST"
    rejects 'a slots=0' "slots is '0'"
    rejects 'a slots=1 slots=2' 'twice'
    rejects 'a cpus=2' "'cpus' is unknown"
    rejects 'n[3-1]' 'bad range'
    rejects 'n[1-' "isn't HOST"
    rejects 'n[1-999999999]' 'too many hosts'
    rejects 'a\x01b' 'byte 0x01'
    rejects 'node\xe2\x80\x93a' 'byte 0xe2 .*ASCII'
    printf '# none\n\n' >hosts
    refuses 'hosts has no hosts' "$kvlane" run -n 1 -H hosts true
    refuses 'missing: No such file' "$kvlane" run -n 1 -H missing true
    refuses 'Is a directory' "$kvlane" run -n 1 -H . true
    refuses '/dev/zero is longer than' "$kvlane" run -n 1 -H /dev/zero true
}

test_a_command_line_of_mxnets_launcher() {
    printf 'a\nb\nc\n' >hosts
    HIDDEN=secret run 0 --dry-run --num-workers 2 --hostfile hosts --launcher ssh --env HIDDEN \
        --sync-dst-dir /tmp/job --env-server K:a:b --env-worker 'K=c d' python3 train.py -n 5
    has out '^\[scheduler\] '
    has out '^\[server 0 on a\] .* K=a:b .* kvlane server$'
    has out '^\[server 1 on b\] '
    has out "^\[worker 0 on c\] .* K='c d' .* python3 train.py -n 5$"
    has out '^\[worker 1 on a\] '
    has out '^# directory: /tmp/job$'
    has out '^# copy: rsync .* c:/tmp/job/$'
    has out '^# forwarded: .*HIDDEN'
    lacks out 'secret|TOKEN|scheduler\].* K='
}

test_the_job_stays_here_when_it_would_under_mxnets_launcher() {
    run 0 -n 1 -s 0 -H None --sync-dst-dir None echo here
    is_empty err
    run 0 -n 1 -s 0 --launcher ssh echo here
    has err 'warning: -H names no hosts file'
    run 0 -n 1 -s 0 --launcher local -H missing --sync-dst-dir /none echo here
    has err 'warning: the launcher is local'
    has_lines out '[worker 0] here'
}

test_the_hosts_of_an_allocation() {
    unset SLURM_JOB_NODELIST PE_HOSTFILE PBS_NODEFILE LSB_DJOB_HOSTFILE
    placement=(-n 2 -s 0 --dry-run)
    SLURM_JOB_NODELIST='n[1-2]' run 0 --launcher slurm true
    has out '^# start: srun .* --nodelist=n2$'
    printf 'n1 2 all.q@n1 UNDEFINED\nn2 1 all.q@n2 0,1\n' >nodes
    PE_HOSTFILE=nodes run 0 --launcher sge true
    has out '^# start: qrsh -inherit n2$'
    printf 'n1\nn1\nn2\n' >nodes
    PBS_NODEFILE=nodes run 0 --launcher mpi true
    has out '^# start: mpirun .* n2$'
    refuses 'salloc' "$kvlane" run -n 1 --launcher slurm true
}

test_bad_flags() {
    echo me@a >hosts
    refuses 'dmlc-submit.*KVLANE_TOKEN_FILE.*KVLANE_AUTH=off' "$kvlane" run -n 1 --launcher yarn true
    refuses 'one of local, ssh, mpi, slurm, sge' "$kvlane" run -n 1 --launcher pigeon true
    refuses 'only ssh takes' "$kvlane" run -n 1 -H hosts --launcher mpi --dry-run true
    refuses "can't hold" "$kvlane" run -n 1 -H hosts --sync-dst-dir '/*' --dry-run true
    refuses '--log-dir is empty' "$kvlane" run -n 1 --log-dir '' true
    refuses 'NAME:VALUE' "$kvlane" run -n 1 --env-worker NAME true
    refuses 'NAME:VALUE' "$kvlane" run -n 1 --env 'A B' true
    refuses 'number of seconds' "$kvlane" run -n 1 --grace -1 true
    refuses 'HOST:PORT' "$kvlane" run -n 1 --scheduler a:b true
    refuses 'ROLE:RANK=COMMAND' "$kvlane" run -n 1 --wrap gdb true
    refuses 'ROLE:RANK=COMMAND' "$kvlane" run -n 1 --wrap worker=gdb true
    refuses 'worker 1, but the job has 1' "$kvlane" run -n 1 --wrap worker:1=gdb true
    refuses 'scheduler 0, but the job has 0' "$kvlane" run -n 1 -s 0 --wrap scheduler=gdb true
    refuses 'twice' "$kvlane" run -n 1 --wrap worker:0=a --wrap worker:0=b true
    refuses 'empty' "$kvlane" run -n 1 --wrap 'worker:0= ' true
    refuses 'unclosed' "$kvlane" run -n 1 --wrap 'worker:0=a "b' true
    run 0 -n 1 --env NOT_SET_HERE --dry-run true
    has err "NOT_SET_HERE, which isn't set"
}

test_a_wrapper_is_split_but_not_expanded() {
    run 0 -n 1 --dry-run --wrap 'Worker:0=a "b c" '"'\$d'"' e\ f ""' --wrap server:0=/bin/gdb x
    has out "^\[worker 0\] .*_ID=0 a 'b c' '.d' 'e f' '' x$"
    has out '^\[server 0\] .* /bin/gdb --args kvlane server$'
}

run_tests
