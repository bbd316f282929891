# kvlane-bench starts its job with these too.
launcher_sources = files(
  'blame.c',
  'descendants.c',
  'hosts.c',
  'job.c',
  'launch.c',
  'relay.c',
  'remote.c',
  'sink.c',
  'supervisor.c',
  'words.c',
)
run_sources = files('command.c')
