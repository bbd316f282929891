#!/bin/bash
# kvlane's source inside another meson project, and on a machine with a C compiler alone.
set -uo pipefail
# shellcheck source=tests/packaging/support.sh
source "${SOURCE_DIR:?}/tests/packaging/support.sh"

# A whole build can outlast the harness's limit on a busy machine; meson has one for this script.
build() {
    ninja -C build >out 2>err || fail 'the build failed'
}

test_a_subproject_builds_the_library_and_the_command_alone() {
    local kvlane=build/subprojects/kvlane/tools/kvlane
    # What the copy lacks can't be needed.
    mkdir -p subprojects/kvlane
    cp -r "$SOURCE_DIR"/{meson.build,meson_options.txt,cmake,include,lib,tools} subprojects/kvlane
    copy_examples
    documented ini >subprojects/kvlane.wrap
    documented meson >meson.build
    cat >>meson.build <<'END'
executable('allreduce-static', 'allreduce.c', dependencies: dependency('kvlane', static: true))
find_program('kvlane')
END
    expect 0 meson setup build --buildtype plain --force-fallback-for kvlane
    lacks out 'cmocka|openblas|zlib|[Pp]ython|WARNING'
    build
    runs_allreduce "$kvlane" build/allreduce
    runs_sum "$kvlane" build/sum
    is_static build/allreduce-static
    runs_allreduce "$kvlane" build/allreduce-static
}

test_the_checkout_configures_with_no_cxx_compiler() {
    expect 0 env CXX="$PWD/none" meson setup build "$SOURCE_DIR"
    has build/build.ninja '^build lib/libkvlane\.a:'
    lacks build/build.ninja 'cpp_(COMPILER|LINKER)'
}

run_tests
