#!/bin/bash
# Usage: tests/packaging/wheel.sh WHEEL
#
# The wheel, on hosts that are unlike the one that built it. `./dev wheel --check` runs this.
set -uo pipefail
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
# shellcheck source=tests/tools/tap.sh
source "$root/tests/tools/tap.sh"

wheel=$(realpath "${1:?usage: tests/packaging/wheel.sh WHEEL}")
tools=$("$root/python/manylinux/toolchain")/tools || exit
readonly root wheel tools cache=${XDG_CACHE_HOME:-$HOME/.cache}/kvlane
readonly oldest_python=3.9 newest_python=3.14
hang_limit=1800
unset LD_LIBRARY_PATH PYTHONPATH

# install_for VERSION [PACKAGE]...: puts the wheel in a new environment of that Python, first in PATH.
install_for() {
    expect 0 micromamba create --quiet --yes --prefix "$PWD/python" --override-channels \
        --channel conda-forge "python=$1" pip
    PATH=$PWD/python/bin:$PATH
    expect 0 python -m pip install --no-compile "$wheel" "${@:2}"
}

write_the_manuals_example() {
    # shellcheck disable=SC2016
    sed -n '/^```python$/,/^```$/{/^```$/q;/^```/!p}' "$root/docs/python.md" >"$1"
}

# trains COMMAND...: the command runs that example with two workers.
trains() {
    expect 0 "$@"
    has_lines out '[worker 0] rank 0 of 2: 5.000' '[worker 1] rank 1 of 2: 5.000'
    is_empty err
}

test_it_needs_only_glibc_and_shares_no_symbol() {
    local file
    [[ $wheel == *-cp39-abi3-*manylinux_2_17_x86_64* ]] || fail 'it has other tags'
    expect 0 "$tools/bin/auditwheel" show "$wheel"
    has out '"manylinux_2_17_x86_64"'
    expect 0 "$tools/bin/python" -m zipfile --extract "$wheel" .
    for file in kvlane/_core.abi3.so *.data/scripts/kvlane{,-bench}; do
        expect 0 readelf --dynamic "$file"
        has out 'NEEDED.*libc\.so'
        grep -E 'NEEDED|PATH' out | grep -vE '\[(lib(c|m|dl|rt|pthread)|ld-linux-x86-64)\.so' >others
        is_empty others
        # So a program's own hwloc can neither take our calls nor be given ours.
        expect 0 nm --dynamic "$file"
        lacks out ' (hwloc|json|sodium|crypto|randombytes|ibv|rdma|kv[il])_'
    done
    expect 0 nm --dynamic --defined-only --format=just-symbols kvlane/_core.abi3.so
    has_lines out PyInit__core _init _fini
    for file in hwloc/COPYING jansson/LICENSE libsodium/LICENSE; do
        has "$(echo *.dist-info)/licenses/$file" 'Copyright'
    done
}

unpack_bare_debian() {
    local archive=$cache/bare-bookworm.tar
    if [[ ! -e $archive ]]; then
        expect 0 mmdebstrap --variant=essential --include=python3-numpy bookworm bare.tar
        mv bare.tar "$archive"
    fi
    mkdir bare
    expect 0 tar --extract --no-same-owner --exclude './dev/*' --file "$archive" --directory bare
}

test_a_job_runs_in_a_debian_that_has_only_python_and_numpy() {
    local transport pip=("$tools"/lib/python3.11/ensurepip/_bundled/pip-*.whl)
    # shellcheck disable=SC2016
    local inside=(unshare --map-root-user --mount sh -ec '
        for folder in dev proc sys; do mount --rbind "/$folder" "bare/$folder"; done
        exec /usr/sbin/chroot bare env -i PATH=/usr/local/bin:/usr/bin "$@"' -)
    unpack_bare_debian
    find bare -name 'lib*.so*' >libraries
    has libraries 'libc\.so'
    lacks libraries 'hwloc|sodium|jansson|ibverbs|rdmacm'
    cp "$wheel" "${pip[0]}" bare
    write_the_manuals_example bare/train.py
    expect 0 "${inside[@]}" python3 "/${pip[0]##*/}/pip" install --no-index --break-system-packages \
        "/${wheel##*/}"

    for transport in auto shm tcp; do
        trains "${inside[@]}" kvlane run -n 2 -s 1 --transport "$transport" python3 train.py
    done
    expect 1 "${inside[@]}" kvlane run -n 2 -s 1 --transport rdma python3 train.py
    has err "transport is rdma, but libibverbs can't be loaded .*; install rdma-core"
    expect 0 "${inside[@]}" kvlane doctor
    has out 'install rdma-core'
    expect 0 "${inside[@]}" kvlane-bench pushpull -n 2 -s 1
}

# The toolchain has CentOS 7's glibc itself, and not only its symbols.
test_a_job_runs_on_the_oldest_glibc() {
    local glibc=$tools/x86_64-conda-linux-gnu/sysroot/lib64 program
    install_for "$oldest_python" 'numpy==1.23.*'
    for program in "python$oldest_python" kvlane; do
        # A copy, since micromamba's files are hard links to its cache.
        expect 0 "$tools/bin/patchelf" --set-interpreter "$glibc/ld-linux-x86-64.so.2" \
            --output "python/bin/old-$program" "python/bin/$program"
    done
    write_the_manuals_example train.py
    echo 'import os; assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.17"' >>train.py
    trains env LD_LIBRARY_PATH="$glibc" old-kvlane run -n 2 -s 1 "old-python$oldest_python" train.py
}

test_the_python_tests_pass_on_the_oldest_python() {
    install_for "$oldest_python" pytest ml_dtypes
    expect 0 pytest --quiet "$root/tests/python/numpy"
}

test_the_python_tests_pass_on_the_newest_python() {
    install_for "$newest_python" pytest ml_dtypes
    expect 0 pytest --quiet "$root/tests/python/numpy"
}

test_a_job_runs_over_rdma() {
    install_for "$newest_python" pytest
    expect 0 pytest --quiet "$root/tests/python/test_rdma.py"
}

test_pip_still_builds_from_git() {
    expect 0 /usr/bin/python3 -m venv python
    expect 0 python/bin/pip install pytest
    expect 0 python/bin/pytest --quiet "$root/tests/python/test_install.py"
}

run_tests
