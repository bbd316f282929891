test(
  'clusters-variables',
  executable('test_variables', 'test_variables.c', dependencies: [cmocka_dep, internal_dep]),
  env: tap_env,
  protocol: 'tap',
)
cluster_worker = executable('allreduce', '../../examples/allreduce.c', dependencies: kvlane_dep)
foreach name, suite : {'networks': [], 'lossy-link': [], 'managers': 'slow', 'kubernetes': 'slow'}
  test(
    'clusters-' + name,
    find_program(name + '.sh'),
    env: {'SOURCE_DIR': meson.project_source_root(), 'BUILD_DIR': meson.project_build_root()},
    depends: [kvlane_exe, bench_exe, cluster_worker],
    protocol: 'tap',
    suite: suite,
    timeout: 600,
  )
endforeach
