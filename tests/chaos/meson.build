chaos_trial = executable(
  'trial',
  files('echo.c', 'faults.c', 'node.c', 'plan.c', 'trial.c', 'workload.c'),
  include_directories: '../faults',
  dependencies: faults_support,
)
chaos_scale = executable(
  'scale',
  files('crowd.c', 'endurance.c'),
  include_directories: '../faults',
  dependencies: faults_support,
)
