subdir('run')
subdir('status')

tools_include = include_directories('.')

# kvlane-bench reads its flags and starts its job with the same code.
launcher_lib = static_library(
  'kvlane-launcher',
  files('flags.c', 'serve.c'),
  launcher_sources,
  include_directories: tools_include,
  dependencies: internal_dep,
)
launcher_dep = declare_dependency(
  link_with: launcher_lib,
  include_directories: tools_include,
  dependencies: internal_dep,
)

subdir('doctor')

kvlane_exe = executable(
  'kvlane',
  files('command_serve.c', 'grace.c', 'main.c'),
  files('export/command.c', 'export/draft.c', 'export/export.c', 'export/table.c'),
  files('doctor/command.c'),
  run_sources,
  status_sources,
  dependencies: [launcher_dep, doctor_dep],
  install: true,
)
