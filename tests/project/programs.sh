#!/bin/bash
# Builds and runs programs as a user would: against the build directory, and against an installation.
set -uo pipefail
# shellcheck source=tests/tools/tap.sh
source "${SOURCE_DIR:?}/tests/tools/tap.sh"

# Meson sets it, which would hide a program that can't find the library by itself.
unset LD_LIBRARY_PATH

readonly strict=(-Wall -Wextra -Wpadded -pedantic -Werror)
readonly alone_output='rank 0 of 1: the sum is 1'

# readme_block LANGUAGE: the README's code blocks in that language.
readme_block() {
    sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/{/^\`\`\`/!p}" "$SOURCE_DIR/README.md"
}

# build COMPILER ARGUMENT...: makes ./program with the flags that pkg-config gives.
build() {
    local flags
    expect 0 pkg-config --cflags --libs kvlane
    read -ra flags <out
    expect 0 "$@" "${SANITIZE_FLAG:?}" -o program "${flags[@]}"
}

use_build_directory() {
    export PKG_CONFIG_PATH=${BUILD_DIR:?}/meson-uninstalled
}

# Its dependencies' paths move under the sysroot too, where the compiler ignores them.
use_installation() {
    expect 0 meson install -C "$BUILD_DIR" --no-rebuild --destdir "$PWD/root"
    libdir=$PWD/root${INSTALL_LIBDIR:?}
    export PKG_CONFIG_PATH=$libdir/pkgconfig PKG_CONFIG_SYSROOT_DIR=$PWD/root
}

test_the_readme_shows_the_example_file() {
    diff <(readme_block c) "$SOURCE_DIR/examples/allreduce.c" || fail 'the two differ'
}

# The transcript's commands run as they stand, in a directory that looks like the checkout.
test_the_readme_transcript_is_true() {
    local wanted
    mkdir examples
    readme_block c >examples/allreduce.c
    ln -s "$BUILD_DIR" build
    {
        echo "cc() { command cc $SANITIZE_FLAG \"\$@\"; }"
        readme_block console | sed -n 's/^\$ //p'
    } >commands
    mapfile -t wanted < <(readme_block console | grep -v '^\$ ')
    expect 0 bash -e commands
    has_lines out "${wanted[@]}"
    has out "^$alone_output\$"
    has out '^\[worker 2\] rank 2 of 3: the sum is 6$'
    is_empty err
}

test_the_example_runs_in_a_joint_job() {
    use_build_directory
    build cc -std=c11 "${strict[@]}" "$SOURCE_DIR/examples/allreduce.c"
    expect 0 "$BUILD_DIR/tools/kvlane" run -n 2 -s 0 ./program
    has_lines out '[worker 0] rank 0 of 2: the sum is 3' '[worker 1] rank 1 of 2: the sum is 3'
}

test_each_header_compiles_alone_with_no_padding() {
    local header
    for header in "$SOURCE_DIR"/include/kvlane.h "$SOURCE_DIR"/include/kvlane/*.h; do
        expect 0 cc -std=c11 "${strict[@]}" -fsyntax-only -x c "$header"
        expect 0 c++ -std=c++17 "${strict[@]}" -fsyntax-only -x c++ "$header"
    done
}

test_the_main_header_includes_all_the_others() {
    local headers=("$SOURCE_DIR"/include/kvlane/*.h)
    sed -nE 's,^#include "kvlane/(.*)",\1,p' "$SOURCE_DIR/include/kvlane.h" >included
    has_lines included "${headers[@]##*/}"
}

test_the_initializers_work_in_c() {
    use_build_directory
    build cc -std=c11 "${strict[@]}" "$SOURCE_DIR/tests/project/header.c"
    expect 0 ./program
}

test_the_initializers_work_in_cxx() {
    use_build_directory
    build c++ -std=c++17 "${strict[@]}" -x c++ "$SOURCE_DIR/tests/project/header.c"
    expect 0 ./program
}

test_the_installed_shared_library_and_command_work() {
    use_installation
    build cc "$SOURCE_DIR/examples/allreduce.c"
    export LD_LIBRARY_PATH=$libdir
    expect 0 ldd program
    grep -qF "libkvlane.so.0 => $libdir/" out || fail 'it uses another library'
    expect 0 "root${INSTALL_BINDIR:?}/kvlane" run -n 1 ./program
    has_lines out "[worker 0] $alone_output"
}

test_the_installed_static_library_works() {
    local dependencies cflags libs
    use_installation
    mapfile -t dependencies < <(pkg-config --print-requires-private kvlane)
    read -ra cflags < <(pkg-config --cflags kvlane)
    read -ra libs < <(pkg-config --libs "${dependencies[@]}")
    expect 0 cc "$SANITIZE_FLAG" "${cflags[@]}" "$SOURCE_DIR/examples/allreduce.c" -o program \
        "$libdir/libkvlane.a" "${libs[@]}" -pthread -lm
    expect 0 ldd program
    lacks out libkvlane
    expect 0 ./program
    has_lines out "$alone_output"
}

run_tests
