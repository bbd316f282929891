# shellcheck shell=bash
# shellcheck disable=SC2154 # soft-roce/run sets the options
# The QEMU command line of one guest. Paths are relative to the job directory, which keeps them
# free of commas and short enough for Unix sockets.

# One for each device, from the ranges reserved for documentation.
readonly subnets=(192.0.2 198.51.100 203.0.113)

# The number of a device's subnet, which is also that of its hub.
hub_of() {
    if $one_subnet; then echo 0; else echo "$1"; fi
}

# The addresses of a guest's devices, with commas between them.
addresses_of() {
    local guest=$1 device hub addresses=''
    for ((device = 0; device < devices; device++)); do
        hub=$(hub_of "$device")
        addresses+=,${subnets[hub]}.$((20 * (device - hub) + guest + 1))
    done
    echo "${addresses#,}"
}

add_processors_and_memory() {
    if kvm_is_usable; then
        qemu+=(-accel kvm -cpu host)
    else
        # Told that `rep movsb` is fast, the guest would copy byte by byte, at half the speed
        # overall. The other features only make each access to memory dearer to emulate.
        qemu+=(-accel 'tcg,thread=multi' -cpu 'max,erms=off,fsrm=off,la57=off,smap=off,pku=off')
    fi
    local node node_cpus=$((cpus / numa_nodes)) node_mib=$((memory_mib / numa_nodes))
    qemu+=(-smp "$cpus,sockets=$numa_nodes" -m "$((node_mib * numa_nodes))M")
    ((numa_nodes > 1)) || return 0
    for ((node = 0; node < numa_nodes; node++)); do
        local cpu_range=$((node * node_cpus))-$(((node + 1) * node_cpus - 1))
        qemu+=(-object "memory-backend-ram,id=memory$node,size=${node_mib}M"
            -numa "node,nodeid=$node,cpus=$cpu_range,memdev=memory$node")
    done
}

add_kernel() {
    local guest=$1
    local arguments=(
        console=ttyS0 earlyprintk=ttyS0 quiet panic=-1 oops=panic
        # These cost an emulated CPU much and give a throwaway guest nothing.
        mitigations=off cryptomgr.notests init_on_alloc=0
        # On a busy host the kernel's checks of its clocks fail for no fault of the clocks.
        no_timer_check tsc=reliable
        "guest=$guest" "guests=$guests" "addresses=$(addresses_of "$guest")"
        "rdma_command=$(find_command rdma)"
    )
    ! $one_subnet || ! $tuned || arguments+=(shares_subnet=yes)
    # An emulated CPU reads the host's time-stamp counter. Left to measure its rate on a busy host,
    # about one kernel in seventy gets a clock that runs tens of times too fast.
    kvm_is_usable || arguments+=("tsc_early_khz=$(tsc_khz)")
    qemu+=(-kernel kernel -initrd initramfs -append "${arguments[*]}")
}

# The command's output leaves as the ports' log files, on descriptors 3 and 4. QEMU writes those
# before the guest goes on (given ioeventfd=off), so a slow reader loses nothing at shutdown.
add_ports() {
    local guest=$1 port
    qemu+=(-serial "file:console$guest" -device 'virtio-serial-pci,max_ports=4,ioeventfd=off'
        -chardev "pipe,id=control,path=control$guest"
        -chardev 'file,id=stdout,path=/dev/null,logfile=/dev/fd/3'
        -chardev 'file,id=stderr,path=/dev/null,logfile=/dev/fd/4')
    for port in control stdout stderr; do
        qemu+=(-device "virtserialport,chardev=$port,name=$port")
    done
}

# Each QEMU has a hub for each subnet, and the others' hubs plug into guest 0's by Unix sockets.
plug_hub() {
    local guest=$1 hub=$2 peer cable server=off
    ((guest != 0)) || server=on
    for ((peer = 1; peer < guests; peer++)); do
        ((guest == 0 || guest == peer)) || continue
        cable=cable$peer-$hub
        qemu+=(-netdev "stream,id=$cable,server=$server,addr.type=unix,addr.path=$cable"
            -netdev "hubport,id=hub-$cable,hubid=$hub,netdev=$cable")
    done
}

add_network() {
    local guest=$1 device hub mac
    ((guests > 1)) || return 0
    for ((device = 0; device < devices; device++)); do
        hub=$(hub_of "$device")
        ((hub != device)) || plug_hub "$guest" "$hub"
        printf -v mac '52:54:00:00:%02x:%02x' "$device" "$((guest + 1))"
        qemu+=(-netdev "hubport,id=net$device,hubid=$hub"
            -device "virtio-net-pci,netdev=net$device,mac=$mac,romfile=")
    done
}

# Sets the array `qemu`.
make_qemu_command() {
    local guest=$1
    qemu=("$(find_command qemu-system-x86_64)" -nodefaults -no-user-config -no-reboot
        -display none -nic none
        -virtfs 'local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap')
    add_processors_and_memory
    add_kernel "$guest"
    add_ports "$guest"
    add_network "$guest"
}
