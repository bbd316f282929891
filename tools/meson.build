# kvlane-bench reads its flags and starts its job with the same code.
launcher_lib = static_library(
  'kvlane-launcher',
  files(
    'blame.c',
    'descendants.c',
    'flags.c',
    'job.c',
    'launch.c',
    'relay.c',
    'serve.c',
    'sink.c',
    'supervisor.c',
  ),
  dependencies: internal_dep,
)
launcher_dep = declare_dependency(
  link_with: launcher_lib,
  include_directories: include_directories('.'),
  dependencies: internal_dep,
)

kvlane_exe = executable(
  'kvlane',
  files('command_run.c', 'command_serve.c', 'main.c'),
  files('export.c', 'export_command.c', 'export_table.c'),
  dependencies: launcher_dep,
  install: true,
)
