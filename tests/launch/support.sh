# shellcheck shell=bash
# What must hold under every launcher. Each check takes its flags from $placement.
# shellcheck disable=SC2016 # the workers' scripts expand their own variables
launch_dir=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
# shellcheck source=tests/tools/tap.sh
source "$launch_dir/../tools/tap.sh"
# shellcheck source=tests/tools/family.sh
source "$launch_dir/../tools/family.sh"
BUILD_DIR=$(realpath "${BUILD_DIR:?}")
kvlane=$BUILD_DIR/tools/kvlane quitter=$BUILD_DIR/tests/tools/quitter
# shellcheck disable=SC2034 # for the scripts that source this
saver=$BUILD_DIR/tests/tools/saver

# run STATUS FLAG... COMMAND...
run() {
    expect "$1" "$kvlane" run "${placement[@]}" "${@:2}"
}

# No process of the job is left in this pid namespace, nor any bootstrap command or session.
nothing_runs() {
    ! grep -sE '^(kvl|quitter|saver|mnist|ssh$|rsync|mpirun|srun|qrsh)' /proc/[0-9]*/comm &&
        ! grep -sa '^sshd: [a-z]*@' /proc/[0-9]*/cmdline
} >left

allow_cores() {
    [[ $(</proc/sys/kernel/core_pattern) != *[/\|@]* ]] || skip 'cores go elsewhere on this machine'
    ulimit -c unlimited || skip 'cores are not allowed'
    export ASAN_OPTIONS=${ASAN_OPTIONS-}:disable_coredump=0 # else the launcher lowers the limit
}

# One job shows all of it, since a cluster manager takes seconds to start each.
check_what_arrives() {
    local words=('a b' '' "'\"\\" '$(touch ran); * `touch ran` !! ~' $'\n\xff\r' -n --help)
    local folder="it's a \$folder" rank
    mkdir -p "$folder/lib" && cd "$folder" || exit
    python3 -m venv --without-pip env
    cat >worker <<'END'
printf '%s\0' "$@" "$ODD" "$SET" "$PWD" "$PYTHONPATH" "$LD_LIBRARY_PATH" "$VIRTUAL_ENV" \
    "$CONDA_PREFIX" "$KVLANE_LANES" "$(python -c 'import sys; print(sys.prefix)')" >got$KVLANE_RANK
cat >input$KVLANE_RANK
[ $KVLANE_RANK = 1 ] || cat input0
END
    python3 -c 'import sys; sys.stdout.buffer.write((bytes(range(14, 256)) + bytes(range(11))) * 999)' >input
    ODD="${words[*]}" PATH=$PWD/env/bin:$PATH VIRTUAL_ENV=$PWD/env CONDA_PREFIX=/conda \
        PYTHONPATH='/a b:/c' LD_LIBRARY_PATH=$PWD/lib run 0 -n 2 -s 0 --lanes 2 --env ODD \
        --env-worker "SET:${words[*]}" sh worker "${words[@]}" <input
    for rank in 0 1; do
        cmp "got$rank" <(printf '%s\0' "${words[@]}" "${words[*]}" "${words[*]}" "$PWD" '/a b:/c' \
            "$PWD/lib" "$PWD/env" /conda 2 "$PWD/env") || fail "worker $rank got other things"
    done
    cmp input input0 || fail 'the input changed on its way'
    is_empty input1
    cmp input <(sed 's/^\[worker 0\] //' out) || fail 'the output changed on its way'
    [[ ! -e ran ]] || fail 'an argument was run'
}

check_a_job_assembles() {
    run 0 -n 2 -s 1 --transport tcp "$quitter" close
    has_lines out '[worker '{0,1}'] joined'
    is_empty err
    eventually nothing_runs
}

# check_the_process_group FLAG...: each worker leaves its variables in group.RANK, and worker 0
# listens at MASTER_ADDR and MASTER_PORT as PyTorch's store does, until the others have called.
check_the_process_group() {
    cat >group.py <<'END'
import os, socket, sys, time
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if rank == 0:
    store = socket.create_server(("", port))
    for _ in range(size - 1):
        store.accept()[0].close()
else:
    for _ in range(3000):
        with socket.socket() as client:
            if client.connect_ex((host, port)) == 0:
                break
        time.sleep(0.02)
names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"
with open(f"group.{os.environ['KVLANE_RANK']}", "w") as file:
    print(*(os.environ[name] for name in names), file=file)
assert "TORCHELASTIC_USE_AGENT_STORE" not in os.environ
sys.exit(rank == 0 and os.environ["KVL_ATTEMPT"] == "1")
END
    RANK=7 MASTER_PORT=1 TORCHELASTIC_USE_AGENT_STORE=True run 0 -n 3 "$@" --restarts 1 python3 group.py
    has err 'restart 1 of 1'
    cat group.? >groups
}

# check_a_failure_is_named HOST_OF_WORKER_1
check_a_failure_is_named() {
    run 3 -n 2 -s 0 sh -c '[ $KVLANE_RANK = 0 ] && exec sleep 300; echo last words; exit 3'
    has err "failed: worker 1 \(pid [0-9]+ on $1\) exited with status 3"
    has err '^    last words$'
    eventually nothing_runs
}

# check_nothing_outlives SIGNAL
check_nothing_outlives() {
    start_family
    kill "-$1" "$launcher"
    family_ends_with $((128 + $(kill -l "$1")))
    is_empty err
    eventually nothing_runs
}

# start_savers FLAG... COMMAND...: two workers, which run $saver in the current folder.
start_savers() {
    rm -rf running agreed saved.* checkpoint
    "${starter[@]}" "$kvlane" run -n 2 --transport tcp "${placement[@]}" "$@" >out 2>err &
    launcher=$!
    trap 'kill -INT $(jobs -p) 2>/dev/null' EXIT
    eventually test -e running
}

# savers_end_with SIGNAL
savers_end_with() {
    local status=0
    wait "$launcher" || status=$?
    ((status == 128 + $(kill -l "$1"))) || fail "status $status after $1"
    has_lines <(cat saved.[01]) "$(kill -l "$1")"{,}
    compgen -G 'checkpoint/*/manifest.json' || fail 'there is no checkpoint'
}

# check_savers_save SIGNAL FLAG... COMMAND...
check_savers_save() {
    start_savers "${@:2}"
    kill "-$1" "$launcher"
    savers_end_with "$1"
    is_empty err
}

# pids_named NAME: in this pid namespace.
pids_named() {
    grep -lsx "$1" /proc/[0-9]*/comm | cut -d / -f 3
}

# descendants_of PID: itself included.
descendants_of() {
    local stat
    echo "$1"
    grep -lsE "\) . $1 " /proc/[0-9]*/stat | while read -r stat; do
        descendants_of "${stat//[^0-9]/}"
    done
}

# gdb gets its commands from the keyboard, and ^C goes to the program that it runs.
check_gdb_has_the_terminal() {
    type -P gdb >/dev/null || skip 'gdb is not installed'
    printf '%q ' "$kvlane" run "${placement[@]}" -n 2 -s 0 --wrap 'worker:1=gdb -q -nx' \
        /bin/sh -c 'echo $$ >pid$KVLANE_RANK; until [ -e go ]; do sleep 0.02; done' >line
    type_commands() {
        eventually grep -qs '(gdb) ' out
        printf 'run\r'
        eventually test -s pid1
        printf '\003'
        eventually grep -q 'received signal SIGINT' out
        printf 'kill\ry\rshell touch go\rquit\r'
        eventually grep -q 'kept' out
    }
    TERM=dumb SHELL=/bin/bash expect 0 script -qec \
        'modes=$(stty -g); bash line && [[ $(stty -g) == "$modes" ]] && echo kept' /dev/null \
        < <(type_commands)
    lacks out '\[worker 1\]'
}
