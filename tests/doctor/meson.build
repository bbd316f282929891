foreach name : ['ip', 'judge', 'sysfs']
  program = executable('test_' + name, 'test_' + name + '.c', dependencies: [cmocka_dep, doctor_dep])
  test('doctor-' + name, program, env: tap_env, protocol: 'tap', timeout: 300)
endforeach
test(
  'doctor-faults',
  executable(
    'test_doctor_faults',
    'test_faults.c',
    dependencies: [cmocka_dep, doctor_dep],
    link_args: '-Wl,--wrap=kvl_pull,--wrap=gather_host,--wrap=gather_rdma',
  ),
  env: tap_env,
  protocol: 'tap',
  timeout: 300,
)

foreach name : ['local', 'hosts']
  test('doctor-' + name, find_program(name + '.sh'), args: kvlane_exe, protocol: 'tap', timeout: 600)
endforeach

test(
  'doctor-guest',
  find_program('guest.sh'),
  args: kvlane_exe,
  protocol: 'tap',
  suite: ['rdma', 'slow'],
  priority: 1,
  timeout: 1500,
)

test(
  'man-pages',
  find_program('man.sh'),
  args: [meson.project_build_root(), get_option('prefix') / get_option('mandir'), kvlane_exe, bench_exe],
  depends: [man_pages, shared_lib],
  protocol: 'tap',
  suite: 'slow',
  timeout: 300,
)
