#!/bin/bash
# An installation that isn't at its prefix. tests/project/programs.sh has the plain C cases.
set -uo pipefail
# shellcheck source=tests/packaging/support.sh
source "${SOURCE_DIR:?}/tests/packaging/support.sh"

export CFLAGS=${SANITIZE_FLAG:?} CXXFLAGS=$SANITIZE_FLAG LDFLAGS=$SANITIZE_FLAG

# install_under FOLDER
install_under() {
    expect 0 meson install -C "${BUILD_DIR:?}" --no-rebuild --destdir "$PWD/$1"
    prefix=$PWD/$1${INSTALL_PREFIX:?}
    libdir=$PWD/$1${INSTALL_LIBDIR:?}
    kvlane=$PWD/$1${INSTALL_BINDIR:?}/kvlane
    copy_examples
}

# The documented commands run as they stand, but for where pkg-config looks.
test_pkg_config_links_shared_and_static() {
    install_under root
    sed -i "s,^prefix=.*,prefix=$prefix," "$libdir"/pkgconfig/*.pc
    {
        echo "cc() { command cc $CFLAGS \"\$@\"; }; c++() { command c++ $CFLAGS \"\$@\"; }"
        documented sh | grep -E '\(pkg-config'
    } >commands
    expect 0 env PKG_CONFIG_PATH="$libdir/pkgconfig" bash -e commands
    is_static allreduce-static
    runs_allreduce "$kvlane" ./allreduce-static
    export LD_LIBRARY_PATH=$libdir
    runs_allreduce "$kvlane" ./allreduce
    runs_sum "$kvlane" ./sum
}

test_the_ps_headers_shadow_nothing() {
    local flags
    install_under root
    read -ra flags < <(PKG_CONFIG_PATH=$libdir/pkgconfig pkg-config --define-variable=prefix="$prefix" --cflags kvlane)
    mkdir -p real/ps
    echo '#define REAL 1' >real/ps/ps.h
    printf '#include <kvlane.h>\n#include <ps/ps.h>\nint real = REAL;\n' >both.c
    expect 0 cc "${flags[@]}" -Ireal -fsyntax-only both.c

    # dmlc/logging.h gives way even to a folder that comes after ours.
    mkdir real/dmlc
    echo '#define REAL 1' >real/dmlc/logging.h
    printf '#include <dmlc/logging.h>\nint real = REAL;\n' >logging.cc
    expect 0 c++ -I"$prefix/include/kvlane-ps" -Ireal -H -fsyntax-only logging.cc
    has err 'kvlane-ps/dmlc/logging.h'
}

test_cmake_finds_both_targets() {
    install_under 'moved here'
    documented cmake >CMakeLists.txt
    expect 0 cmake -G Ninja -B build -DCMAKE_PREFIX_PATH="$prefix"
    expect 0 cmake --build build
    expect 0 ldd build/sum
    grep -qF "libkvlane.so.0 => $libdir/" out || fail 'it uses another library'
    runs_allreduce "$kvlane" build/allreduce
    runs_sum "$kvlane" build/sum
}

test_cmake_checks_the_version_and_needs_no_cxx() {
    install_under root
    cat >CMakeLists.txt <<END
cmake_minimum_required(VERSION 3.19)
project(versions C)
foreach(wanted 0.0.1 "${PROJECT_VERSION:?};EXACT" 0...99 99 "0.0.1;EXACT" 0...0.0.9 0...<$PROJECT_VERSION)
  find_package(kvlane \${wanted} QUIET)
  string(APPEND found \${kvlane_FOUND})
endforeach()
message(STATUS "found \${found}")
END
    expect 0 cmake -G Ninja -B build -DCMAKE_PREFIX_PATH="$prefix"
    has out 'found 1110000$'
}

run_tests
