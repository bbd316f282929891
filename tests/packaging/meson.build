foreach name : ['installed', 'subproject']
  test(
    'packaging-' + name,
    find_program(name + '.sh'),
    env: project_env,
    depends: [shared_lib, static_lib, kvlane_exe, bench_exe],
    protocol: 'tap',
    suite: 'slow',
    timeout: 900,
  )
endforeach

test(
  'packaging-rdma-core',
  find_program('rdma-core.sh'),
  env: project_env,
  depends: [kvlane_exe, allreduce_exe],
  protocol: 'tap',
  timeout: 300,
)
