# shellcheck shell=bash
# A small cluster for a test script, with real cluster managers that are never installed:
#
#   source "$SOURCE_DIR/tests/tools/tap.sh"
#   source "$SOURCE_DIR/tests/clusters/sandbox.sh"
#   enter_sandbox slurm openmpi    # any of sandbox_packages
#   start_slurm 1
#   run_tests
#
# The script runs again as pid 1 of its own namespaces, so when it ends, in whatever way, the kernel
# ends all that it started. It sees the packages' files in their usual places, and its changes to
# /usr, /etc, /var/lib, /var/spool and /run stay in memory. It is on node1 (192.0.2.1), whose
# interface "wire" leads to node2 (192.0.2.2) and nowhere else; `on-node node2 COMMAND` runs there.
# The nodes share their files. This needs root; without it the script counts as skipped.

clusters_dir=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
declare -rA sandbox_packages=(
    [slurm]='slurmctld slurmd slurm-client munge'
    [gridengine]='gridengine-master gridengine-exec gridengine-client'
    [openmpi]=openmpi-bin
    [mpich]=mpich
    [socat]=socat
    [yaml]=python3-yaml
)

skip_all() {
    echo "1..0 # SKIP $*"
    exit 0
}

bail_out() {
    echo "Bail out! $*"
    tail -n 20 /run/logs/* 2>/dev/null | sed 's/^/# /'
    exit 1
}

# until_ready WHAT COMMAND...
until_ready() {
    local deadline=$((SECONDS + 60))
    until "${@:2}" >/run/logs/ready 2>&1; do
        ((SECONDS < deadline)) || bail_out "$1 didn't start"
        sleep 0.05
    done
}

# The script is run again with no arguments.
enter_sandbox() {
    local name root packages
    local namespaces=(unshare --mount --net --uts --ipc --pid --fork --kill-child --mount-proc)
    PATH=$clusters_dir:$PATH:/usr/sbin:/sbin
    if [[ -v SANDBOX_ROOTS && $$ == 1 ]]; then
        trap 'exit 1' INT TERM # which pid 1 would otherwise ignore
        (set -e; furnish_sandbox)
        # In a condition, the subshell would ignore set -e.
        # shellcheck disable=SC2181
        (($? == 0)) || bail_out "can't set the sandbox up"
        unset SANDBOX_ROOTS "${!SLURM_@}" "${!SGE_@}" "${!OMPI_@}" "${!PMI_@}" "${!PMIX_@}"
        export HOME=/run/home OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
        cd "$PWD" || exit
        return
    fi
    ((EUID == 0)) || skip_all 'the sandbox needs root'
    "${namespaces[@]}" true 2>/dev/null || skip_all 'making namespaces is not permitted'
    export SANDBOX_ROOTS=''
    for name; do
        type -P apt-get >/dev/null || skip_all "$name is fetched with apt-get, which this host lacks"
        read -ra packages <<<"${sandbox_packages[$name]}"
        root=$("$clusters_dir/unpack" "$clusters_dir/../../.cache/clusters" "${packages[@]}") ||
            bail_out "can't fetch ${packages[*]}"
        SANDBOX_ROOTS+=$root$'\n'
    done
    exec setpriv --pdeathsig KILL "${namespaces[@]}" "$0"
}

# overlay FOLDER: the packages' files over the host's, and changes in memory.
overlay() {
    local layers='' root scratch=/run/overlays$1
    mkdir -p "$scratch"/{upper,work}
    for root in /run/packages/*; do
        [[ ! -d $root$1 ]] || layers+=$root$1:
    done
    mount -t overlay overlay -o "lowerdir=$layers$1,upperdir=$scratch/upper,workdir=$scratch/work" "$1"
}

furnish_sandbox() {
    local root folder program number=0
    mount -t tmpfs -o mode=755 tmpfs /run || exit
    mkdir -p /run/{home,logs,nodes,packages}
    # By way of links, since a mount option can't hold every path.
    while read -r root; do
        [[ ! $root ]] || ln -s "$root" "/run/packages/$((++number))"
    done <<<"$SANDBOX_ROOTS"
    for folder in /usr /etc /var/lib /var/spool; do
        overlay "$folder" || exit # whatever set -e does: what follows must not reach the host
    done
    # What the packages' installation scripts would have done.
    for program in /usr/sbin/slurm*-wlm; do
        [[ ! -e $program ]] || ln -sf "$program" "${program%-wlm}"
    done
    for program in /usr/bin/mpi{run,exec}.{mpich,openmpi}; do
        [[ ! -e $program ]] || ln -sf "$program" "${program%.*}"
    done
    make_nodes
}

make_nodes() {
    rm -f /etc/hosts /etc/resolv.conf
    printf '%s\n' '127.0.0.1 localhost' '192.0.2.1 node1' '192.0.2.2 node2' >/etc/hosts
    sed -i 's/^hosts:.*/hosts: files/' /etc/nsswitch.conf
    touch /run/nodes/node{1,2}.{net,uts}
    hostname node1
    mount --bind /proc/self/ns/net /run/nodes/node1.net
    mount --bind /proc/self/ns/uts /run/nodes/node1.uts
    unshare --net=/run/nodes/node2.net --uts=/run/nodes/node2.uts hostname node2
    connect_nodes wire 192.0.2
    ip link set lo up
    on-node node2 ip link set lo up
}

# connect_nodes INTERFACE A.B.C: node N gets the address A.B.C.N.
connect_nodes() {
    local number
    ip link add "$1" type veth peer name "$1" netns /run/nodes/node2.net
    for number in 1 2; do
        on-node "node$number" ip address add "$2.$number/24" dev "$1"
        on-node "node$number" ip link set "$1" up
    done
}

slurm_nodes_are_idle() {
    [[ $(sinfo --noheader --format='%D %T') == "$1 idle" ]]
}

# start_slurm NODES: 1 or 2, each of which claims to have 16 CPUs.
start_slurm() {
    local number
    mkdir -p /run/{munge,slurm} /etc/{munge,slurm}
    rm -f /etc/munge/munge.key
    (umask 077; head -c 128 /dev/urandom >/etc/munge/munge.key)
    munged --foreground --force --seed-file /run/munge/seed >/run/logs/munged 2>&1 &
    cat >/etc/slurm/slurm.conf <<END
ClusterName=sandbox
SlurmctldHost=node1
SlurmUser=root
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/%n
SlurmdPidFile=/run/slurm/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
NodeName=node[1-$1] CPUs=16
PartitionName=all Nodes=ALL Default=YES
END
    until_ready munged munge --no-input
    slurmctld -D >/run/logs/slurmctld 2>&1 &
    until_ready slurmctld grep -q 'Running as primary' /run/logs/slurmctld
    for ((number = 1; number <= $1; number++)); do
        on-node "node$number" slurmd -D >"/run/logs/slurmd$number" 2>&1 &
    done
    until_ready Slurm slurm_nodes_are_idle "$1"
    disown -a
}

gridengine_queue_is_up() {
    qselect -q all.q -qs u >/dev/null && return 1
    qselect -q all.q
}

# One node, with the queue all.q of 16 slots and the parallel environment smp.
start_gridengine() {
    export SGE_ROOT=/var/lib/gridengine SGE_CELL=default
    (set -e; configure_gridengine) >/run/logs/gridengine 2>&1
    # shellcheck disable=SC2181 # as above
    (($? == 0)) || bail_out "can't configure Grid Engine"
    until_ready 'Grid Engine' gridengine_queue_is_up
}

configure_gridengine() {
    local common=$SGE_ROOT/default/common spool=/var/spool/gridengine share=/usr/share/gridengine
    rm -rf "$SGE_ROOT/default" "$spool"
    mkdir -p "$common" "$spool"/{spooldb,qmaster/job_scripts,execd}
    printf '%s\n' 'sge_qmaster 6444/tcp' 'sge_execd 6445/tcp' >>/etc/services
    sed 's/sgeadmin/none/' "$share/default-bootstrap" >"$common/bootstrap"
    echo node1 >"$common/act_qmaster"
    sed -i -E 's/^(min_[ug]id) .*/\1 0/; s,^mailer .*,mailer /bin/true,' "$share/default-configuration"
    "$share/scripts/init_cluster" "$SGE_ROOT" default "$spool/spooldb" root
    sge_qmaster
    until_ready sge_qmaster qconf -as node1

    qconf -ssconf | sed -E 's/^(flush_(submit|finish)_sec) .*/\1 1/; s/^(schedule_interval) .*/\1 0:0:1/' >/run/scheduler
    qconf -Msconf /run/scheduler
    cat >/run/smp <<END
pe_name smp
slots 16
user_lists NONE
xuser_lists NONE
start_proc_args NONE
stop_proc_args NONE
allocation_rule \$fill_up
control_slaves TRUE
job_is_first_task FALSE
urgency_slots min
accounting_summary FALSE
qsort_args NONE
END
    qconf -Ap /run/smp
    qconf -sq | sed -E 's/^(qname) .*/\1 all.q/; s/^(hostlist) .*/\1 node1/; s/^(slots) .*/\1 16/
        s/^(load_thresholds) .*/\1 NONE/; s/^(pe_list) .*/\1 smp/; s,^(shell) .*,\1 /bin/sh,' >/run/queue
    qconf -Aq /run/queue
    sge_execd
}
