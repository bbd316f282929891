# kvlane-bench starts its job with these too.
launcher_sources = files(
  'blame.c',
  'descendants.c',
  'job.c',
  'launch.c',
  'relay.c',
  'sink.c',
  'supervisor.c',
)
run_sources = files('command.c')
