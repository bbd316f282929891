tools_include = include_directories('.')

subdir('support')
subdir('run')
subdir('doctor')

kvlane_exe = executable(
  'kvlane',
  files('main.c', 'serve.c'),
  files('doctor/command.c'),
  files('export/command.c', 'export/draft.c', 'export/export.c', 'export/objects.c', 'export/table.c'),
  files('run/command.c', 'run/dry_run.c', 'run/wrap.c'),
  files('status/command.c', 'status/json.c', 'status/snapshot.c', 'status/table.c'),
  files('store/command.c', 'store/stopping.c', 'store/token.c'),
  dependencies: doctor_dep,
  install: true,
)
