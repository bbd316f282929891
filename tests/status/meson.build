test_status = executable(
  'test_status',
  files('command.c', 'counters.c', 'network.c'),
  c_args: '-DKVLANE_PATH="' + kvlane_exe.full_path() + '"',
  include_directories: '../faults',
  dependencies: [faults_support, dependency('jansson')],
)
# Alone, since `kvlane status` calls on all of the user's schedulers, and other tests count calls.
foreach link : ['shm', 'tcp']
  test(
    'status-' + link,
    test_status,
    args: link,
    depends: kvlane_exe,
    protocol: 'tap',
    is_parallel: false,
    priority: 10, # first, so that they wait for no long test to end
    timeout: 600,
  )
endforeach
