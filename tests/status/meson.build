test_status = executable(
  'test_status',
  files('command.c', 'counters.c', 'network.c'),
  c_args: '-DKVLANE_PATH="' + kvlane_exe.full_path() + '"',
  include_directories: '../faults',
  dependencies: [faults_support, dependency('jansson')],
)
foreach link : ['shm', 'tcp']
  test('status-' + link, test_status, args: link, depends: kvlane_exe, protocol: 'tap', timeout: 600)
endforeach
