quitter = executable('quitter', 'quitter.c', dependencies: internal_dep)
saver = executable('saver', 'saver.c', dependencies: internal_dep)
summer = executable('summer', 'summer.c', dependencies: internal_dep)
visitor = executable('visitor', 'visitor.c', dependencies: internal_dep)
stalling_kvlane = executable(
  'stalling-kvlane',
  'stalled_disk.c',
  objects: kvlane_exe.extract_all_objects(recursive: false),
  dependencies: doctor_dep,
  link_args: '-Wl,--wrap=kvi_objects_output_add',
)
faulty_bench = executable(
  'faulty-bench',
  'faulty_submit.c',
  objects: bench_exe.extract_all_objects(recursive: false),
  dependencies: bench_dependencies,
  link_args: '-Wl,--wrap=kvl_submit',
)

foreach name, programs : {
  'launcher': [kvlane_exe],
  'endings': [kvlane_exe, quitter, saver, summer],
  'serving': [kvlane_exe, saver],
  'store': [kvlane_exe, visitor, stalling_kvlane],
  'bench': [kvlane_exe, bench_exe, faulty_bench],
  'collective': [kvlane_exe, bench_exe, faulty_bench],
  'links': [kvlane_exe, bench_exe, faulty_bench],
  'report': [kvlane_exe, bench_exe, faulty_bench, get_option('bindir'), get_option('datadir')],
}
  test('tools-' + name, find_program(name + '.sh'), args: programs, protocol: 'tap', timeout: 600)
endforeach

counting_bench = executable(
  'counting-bench',
  'counted_verbs.c',
  objects: bench_exe.extract_all_objects(recursive: false),
  dependencies: bench_dependencies,
  link_args: '-Wl,--wrap=kvi_rdma_load_verbs',
)
test(
  'tools-bench-rdma',
  guest_runner,
  args: [
    ['--always-guest', '--timeout', '1500', files('bench-rdma.sh')],
    [counting_bench, bench_exe, files('../../bench/peers/compare')],
  ],
  depends: [kvlane_exe, plain_pushpull],
  protocol: 'tap',
  suite: ['rdma', 'slow'],
  timeout: 1800,
)

counting_visitor = executable(
  'counting-visitor',
  'counted_verbs.c',
  objects: visitor.extract_all_objects(recursive: false),
  dependencies: internal_dep,
  link_args: '-Wl,--wrap=kvi_rdma_load_verbs',
)
test(
  'tools-store-rdma',
  guest_runner,
  args: ['--always-guest', '--timeout', '600', files('store-rdma.sh'), kvlane_exe, counting_visitor],
  protocol: 'tap',
  suite: 'rdma',
  timeout: 900,
)

test_links = executable(
  'test_links',
  'test_links.c',
  objects: bench_exe.extract_objects('links_print.c', 'origin.c', 'stats.c'),
  dependencies: [cmocka_dep, bench_dependencies],
)
test('tools-links-printing', test_links, env: tap_env, protocol: 'tap')
test(
  'tools-peers',
  find_program('peers.sh'),
  args: [files('../../bench/peers/compare'), bench_exe],
  protocol: 'tap',
  timeout: 600,
)
test(
  'tools-peers-mpi',
  find_program('peers-mpi.sh'),
  args: bench_exe,
  protocol: 'tap',
  suite: 'frameworks',
  timeout: 1200,
)
test(
  'tools-report-hosts',
  find_program('report-hosts.sh'),
  env: {'BUILD_DIR': meson.project_build_root()},
  depends: [kvlane_exe, bench_exe],
  protocol: 'tap',
  timeout: 600,
)
