bench_dependencies = [launcher_dep, dependency('dl'), cc.find_library('m')]

subdir('report')

bench_exe = executable(
  'kvlane-bench',
  files('main.c', 'stats.c'),
  files('entry.c', 'pattern.c', 'rounds.c', 'team.c', 'transfer.c', 'workload.c'),
  files('collective.c', 'collective_workload.c'),
  files('links.c', 'links_pair.c', 'links_print.c'),
  files('rows.c', 'rows_workload.c'),
  files('sum.c', 'sum_workload.c'),
  report_sources,
  dependencies: bench_dependencies,
  install: true,
)

subdir('peers')
